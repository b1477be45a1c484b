//! What only the head does: it lets hosts in and out, keeps the roster, and issues certificates.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use qyard_host::machine;
use qyard_model::api::{HostAction, HostChange, HostState, Invitation, Invite};
use qyard_model::cluster::{Member, Roster};
use qyard_model::{Bytes, HostId, HostName, Refusal, Time, limits, printable};
use serde::{Deserialize, Serialize};

use super::token::{self, Secret, Token};
use super::trust::{self, Certificate};
use super::{amend, failed, listener};
use crate::engine::Input;
use crate::site::Site;

const LONGEST_INVITATION: Duration = Duration::from_secs(365 * 24 * 3600);
const LONGEST_POLL: Duration = Duration::from_secs(300);
const ADDRESSES_IN_TOKEN: usize = 4;
const REASON_CHARS: usize = 300;

#[derive(Serialize, Deserialize)]
pub(crate) struct Application {
    pub(super) secret: Secret,
    pub(super) name: HostName,
    pub(super) public_key: Bytes,
    pub(super) listen: SocketAddr,
    pub(super) is_shared: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Admission {
    pub(super) id: HostId,
    pub(super) certificate: Certificate,
    pub(super) roster: Roster,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CheckIn {
    pub(super) roster_version: u64,
    pub(super) listen: Option<SocketAddr>,
    /// If it wants a new certificate.
    pub(super) public_key: Option<Bytes>,
    /// How long the answer may wait for a change of the roster.
    pub(super) patience: Duration,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct News {
    pub(super) roster: Option<Roster>,
    pub(super) certificate: Option<Certificate>,
}

pub(super) fn new_id() -> Result<HostId, Refusal> {
    Ok(HostId((machine::random().map_err(failed)? % u64::from(HostId::SEVERAL.0 - 1)) as u32 + 1))
}

/// A host that listens on all its addresses is reached on the one that it came from.
fn reachable_at(listen: SocketAddr, from: IpAddr) -> String {
    if listen.ip().is_unspecified() { SocketAddr::new(from.to_canonical(), listen.port()) } else { listen }.to_string()
}

/// By which other hosts may reach this one.
pub(super) fn own_addresses(listen: SocketAddr) -> Vec<String> {
    if !listen.ip().is_unspecified() {
        return vec![listen.to_string()];
    }
    let ips = qyard_host::network::own_addresses().into_iter().filter(|ip| listen.is_ipv6() || ip.is_ipv4());
    let ips = ips.take(ADDRESSES_IN_TOKEN).map(|ip| SocketAddr::new(ip, listen.port()).to_string());
    ips.chain([machine::host_name(), "127.0.0.1".into()].map(|name| format!("{name}:{}", listen.port()))).collect()
}

pub(crate) async fn invite(
    site: &Arc<Site>,
    Invite { role, valid_seconds, address }: Invite,
) -> Result<Invitation, Refusal> {
    let valid_for = Some(Duration::from_secs(valid_seconds)).filter(|it| !it.is_zero() && *it <= LONGEST_INVITATION);
    let expires_at =
        Time::now() + valid_for.ok_or_else(|| Refusal::invalid("a token is valid for between 1s and 365d"))?;
    let halves = [machine::random().map_err(failed)?, machine::random().map_err(failed)?];
    let (secret, listen) =
        ((u128::from(halves[0]) << 64 | u128::from(halves[1])).to_le_bytes(), listener::address(site));
    let token = amend(site, move |record| {
        let (roster, office) = record.of_head()?;
        let listen =
            listen.ok_or_else(|| failed("the head cannot listen for other hosts; `qyard daemon status` says more"))?;
        let has_port = |address: &str| address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        limits::check_size("the address", address.as_ref().map_or(0, String::len), limits::NAME_BYTES)?;
        let given =
            address.map(|address| if has_port(&address) { address } else { format!("{address}:{}", listen.port()) });
        office.invitations.retain(|_, (_, until)| *until > Time::now());
        limits::check_count("the open invitations", office.invitations.len() + 1, limits::HOSTS)?;
        office.invitations.insert(token::hash(&secret), (role, expires_at));
        let authority =
            trust::public_key(&office.authority_key)?.0.try_into().map_err(|_| failed("its key is damaged"))?;
        Ok(Token {
            authority,
            secret,
            head: roster.head,
            addresses: given.map_or_else(|| own_addresses(listen), |it| vec![it]),
        })
    });
    Ok(Invitation { token: token.await?.to_string(), expires_at })
}

pub(crate) async fn admit(site: &Arc<Site>, application: Application, from: IpAddr) -> Result<Admission, Refusal> {
    let Application { secret, name, public_key, listen, is_shared } = application;
    let life = site.setup().config.cluster.certificate_life;
    let is_of_a_kind = is_shared == site.is_shared;
    let admission = amend(site, move |record| {
        let id = std::iter::repeat_with(new_id).find(|id| !id.as_ref().is_ok_and(|id| record.names.contains_key(id)));
        let (id, (roster, office)) = (id.expect("there is no end to them")?, record.of_head()?);
        let invitation = office.invitations.remove(&token::hash(&secret)).filter(|(_, until)| *until > Time::now());
        let spent = "the token has been used or has expired; `qyard cluster invite` on the head prints another";
        let (role, _) = invitation.ok_or_else(|| Refusal::forbidden(spent))?;
        if !is_of_a_kind {
            let kind = if is_shared {
                "personal daemons, and this one is shared"
            } else {
                "shared daemons, and this one is personal"
            };
            return Err(Refusal::conflict(format!("the cluster is of {kind}")));
        }
        if roster.find(&name).is_ok() {
            return Err(Refusal::conflict(format!(
                "the cluster has a host {name}; join with another --name and the same token, or if this is that host \
                 reinstalled, after `qyard host forget {name}` on the head"
            )));
        }
        limits::check_count("the hosts", roster.members.len() + 1, limits::HOSTS)?;
        roster.members.insert(id, Member { name, role, address: reachable_at(listen, from), drained: None });
        roster.version += 1;
        let certificate = trust::issue(&office.authority_key, &public_key, (id, role), life)?;
        Ok(Admission { id, certificate, roster: roster.clone() })
    });
    admission.await.inspect(|_| tracing::info!("host {name} has joined from {from}"))
}

pub(crate) async fn check_in(
    site: &Arc<Site>,
    host: HostId,
    from: Option<IpAddr>,
    request: CheckIn,
) -> Result<News, Refusal> {
    let CheckIn { roster_version, listen, public_key, patience } = request;
    let (address, life) = (
        listen.zip(from).map(|(listen, from)| reachable_at(listen, from)),
        site.setup().config.cluster.certificate_life,
    );
    let standing = site.standing();
    let has_moved =
        address.as_ref().zip(standing.member(host)).is_some_and(|(address, member)| *address != member.address);
    let mut certificate = None;
    if has_moved || public_key.is_some() || !standing.is_head() {
        let renewal = amend(site, move |record| {
            let (roster, office) = record.of_head()?;
            let member = roster.members.get_mut(&host).ok_or_else(|| failed("it has just been forgotten"))?;
            if let Some(address) = address.filter(|_| has_moved) {
                member.address = address;
                roster.version += 1;
            }
            public_key.map(|key| trust::issue(&office.authority_key, &key, (host, member.role), life)).transpose()
        });
        certificate = renewal.await?;
    }
    let _ = site.cluster.seen.send(host);
    let changed = |standing: &super::Standing| {
        standing
            .record
            .joined
            .as_ref()
            .map(|joined| &joined.roster)
            .filter(|roster| roster.version != roster_version)
            .cloned()
    };
    let mut standings = site.cluster.standing.subscribe();
    let patience = if certificate.is_some() { Duration::ZERO } else { patience.min(LONGEST_POLL) };
    let _ = tokio::time::timeout(patience, standings.wait_for(|standing| changed(standing).is_some())).await.map(drop);
    // One that was forgotten meanwhile learns it from its next call, which follows at once.
    Ok(News { roster: changed(&site.standing()).filter(|roster| roster.members.contains_key(&host)), certificate })
}

pub(crate) async fn change_hosts(
    site: &Arc<Site>,
    HostChange { hosts, action }: HostChange,
    by: String,
) -> Result<(), Refusal> {
    limits::check_count("the hosts", hosts.len(), limits::HOSTS)?;
    let standings = site.ask(Input::Hosts).await?.standings;
    let done = match &action {
        HostAction::Drain { reason } => format!(
            "drained{}",
            reason.as_ref().map(|why| format!(" ({})", printable(why.as_bytes()))).unwrap_or_default()
        ),
        HostAction::Resume => "resumed".into(),
        HostAction::Forget { .. } => "forgotten".into(),
    };
    let said = format!("{done} by {by}: {}", hosts.iter().map(|name| &**name).collect::<Vec<_>>().join(", "));
    let change = amend(site, move |record| {
        let (roster, _) = record.of_head()?;
        roster.version += 1;
        for name in hosts {
            let id = roster.find(&name)?;
            let drained = match &action {
                HostAction::Drain { reason: Some(why) } => {
                    Some(printable(why.as_bytes()).chars().take(REASON_CHARS).collect())
                }
                HostAction::Drain { reason: None } => Some(format!("drained by {by}")),
                HostAction::Resume => None,
                HostAction::Forget { .. } if id == roster.head => {
                    return Err(Refusal::conflict(format!(
                        "{name} is the head; `qyard cluster leave` there ends the cluster"
                    )));
                }
                HostAction::Forget { force } => {
                    if !force && standings.get(&id).is_some_and(|it| it.state != HostState::Unreachable && it.tasks > 0)
                    {
                        let next_step =
                            format!("`qyard host drain {name}` lets them end, and --force gives them up as lost");
                        return Err(Refusal::conflict(format!("host {name} has jobs; {next_step}")));
                    }
                    roster.members.remove(&id);
                    continue;
                }
            };
            roster.members.entry(id).and_modify(|member| member.drained = drained);
        }
        Ok(())
    });
    change.await.inspect(|()| tracing::info!("{said}"))
}

/// For a host that fails every launch.
pub(crate) fn drain_for(site: Arc<Site>, host: HostId, why: String) {
    let standing = site.standing();
    if let Some(&Member { name, .. }) = standing.member(host).filter(|_| standing.is_head()) {
        let change = HostChange { hosts: vec![name], action: HostAction::Drain { reason: Some(why) } };
        tokio::spawn(async move { change_hosts(&site, change, "itself".into()).await });
    }
}
