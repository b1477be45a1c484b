//! Starting, joining and leaving a cluster, and staying in good standing with its head.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use qyard_model::api::Membership;
use qyard_model::cluster::{HostRole, Member, Roster};
use qyard_model::{HostId, HostName, Refusal, RefusalKind, Time};
use tokio::net::TcpListener;

use super::head::{self, Admission, Application, CheckIn, News};
use super::standing::{Joined, Office};
use super::token::Token;
use super::{amend, dial, failed, listener, trust};
use crate::api::REVOKED;
use crate::engine::Input;
use crate::site::{Site, locked};

/// How long a joining host waits for the head to call back.
const CALLED_BACK_WITHIN: Duration = Duration::from_secs(5);
const CHECK_IN_EVERY: Duration = Duration::from_secs(120);
const RETRY_EVERY: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(30));

pub(crate) fn check_is_alone(site: &Site) -> Result<(), Refusal> {
    let standing = site.standing();
    match standing.head() {
        None => Ok(()),
        Some(HostId::HERE) => {
            Err(Refusal::conflict("this host is the head of a cluster; `qyard cluster invite` lets others in"))
        }
        Some(head) => Err(Refusal::conflict(format!(
            "this host is in the cluster of {}; `qyard cluster leave` first",
            standing.describe(head)
        ))),
    }
}

fn own_name(site: &Site, given: Option<HostName>) -> Result<HostName, Refusal> {
    let name = &site.standing().name;
    // Containers are often named by a number.
    let own = || name.parse().or_else(|_| format!("host-{name}").parse());
    let name = given.map_or_else(own, Ok).and_then(|name| match name.eq_ignore_ascii_case("all") {
        true => Err(Refusal::invalid("in settings, all stands for every host")),
        false => Ok(name),
    });
    name.map_err(|refusal| Refusal::invalid(format!("{refusal}; give this host one with --name")))
}

/// Unless told where, on the usual port, or on any if another daemon of this machine has that.
async fn open_port(
    site: &Site,
    given: Option<SocketAddr>,
    usual_ip: IpAddr,
) -> Result<(TcpListener, SocketAddr), Refusal> {
    let set = site.setup().config.host.listen;
    if given.zip(set).is_some_and(|(given, set)| given != set) {
        return Err(Refusal::conflict("host.listen says otherwise; change that, or leave out --listen"));
    }
    let listener =
        match (given.or(set), listener::bind(given.or(set).unwrap_or((usual_ip, listener::USUAL_PORT).into())).await) {
            (None, Err(_)) => listener::bind((usual_ip, 0).into()).await?,
            (_, result) => result?,
        };
    let address = listener.local_addr().map_err(failed)?;
    Ok((listener, address))
}

async fn enter(site: &Arc<Site>, joined: Joined, port: TcpListener) -> Result<(), Refusal> {
    let (own, listen) = (site.clone(), joined.listen);
    let entered = amend(site, move |record| {
        check_is_alone(&own)?;
        listener::begin(&own, port, listen);
        record.joined = Some(joined);
        Ok(())
    });
    entered.await?;
    // Now, and not in a moment: the very next command goes by it.
    std::fs::write(site.home.cluster_sign(), "").map_err(failed)?;
    let mut connections = site.cluster.head_connections.subscribe();
    let _ = tokio::time::timeout(CALLED_BACK_WITHIN, connections.wait_for(|count| *count > 0)).await.map(drop);
    Ok(())
}

pub(crate) async fn init(site: &Arc<Site>, name: Option<HostName>, listen: Option<SocketAddr>) -> Result<(), Refusal> {
    let (name, (port, listen)) = (own_name(site, name)?, open_port(site, listen, Ipv4Addr::UNSPECIFIED.into()).await?);
    let (me, key, authority_key, role) = (head::new_id()?, trust::new_key()?, trust::new_key()?, HostRole::Full);
    let member = Member { name, role, address: head::own_addresses(listen).remove(0), drained: None };
    let life = site.setup().config.cluster.certificate_life;
    let joined = Joined {
        me,
        certificate: trust::issue(&authority_key, &trust::public_key(&key)?, (me, role), life)?,
        key,
        authority: trust::public_key(&authority_key)?,
        roster: Roster { version: 1, head: me, members: [(me, member)].into() },
        listen,
        head_addresses: Vec::new(),
        office: Some(Office { authority_key, invitations: Default::default() }),
    };
    enter(site, joined, port).await
}

pub(crate) async fn join(
    site: &Arc<Site>,
    token: &str,
    name: Option<HostName>,
    listen: Option<SocketAddr>,
) -> Result<(), Refusal> {
    let (Token { authority, secret, head, addresses: mut head_addresses }, name) =
        (token.parse()?, own_name(site, name)?);
    let connected = dial::first_of(&head_addresses, head, trust::stranger(&authority)?).await;
    let (io, worked, reached) =
        connected.map_err(|why| failed(format!("cannot reach the head that the token names ({why})")))?;
    head_addresses[..=worked].rotate_right(1);
    // On another machine, loopback is this host itself.
    head_addresses.retain(|address| reached.ip().is_loopback() || !address.starts_with("127.0.0.1:"));
    let usual_ip = match reached.ip() {
        ip if ip.is_loopback() => ip,
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let ((port, listen), key) = (open_port(site, listen, usual_ip).await?, trust::new_key()?);
    let application =
        Application { secret, name, public_key: trust::public_key(&key)?, listen, is_shared: site.is_shared };
    let answer = dial::speak_http(io).await?.send_request(dial::post("/peer/join", dial::json(&application))).await;
    let answer = dial::content(answer.map_err(failed)?.map(axum::body::Body::new)).await?;
    let Admission { id, certificate, roster } = dial::parse(answer).await?;
    let authority = authority[..].into();
    enter(site, Joined { me: id, key, certificate, authority, roster, listen, head_addresses, office: None }, port)
        .await
}

pub(crate) async fn leave(site: &Arc<Site>, force: bool) -> Result<(), Refusal> {
    let (standing, hosts) = (site.standing(), site.ask(Input::Hosts).await?);
    let head = standing.head().ok_or_else(|| Refusal::conflict("this host is in no cluster"))?;
    let refuse = |why: &str| Err(Refusal::conflict(format!("{why}; --force leaves all the same")));
    if !force && head == HostId::HERE && hosts.standings.len() > 1 {
        return refuse("the cluster has other hosts, which should leave first");
    }
    let is_revoked = locked(&site.cluster.head_trouble).as_ref().is_some_and(|trouble| trouble.contains(REVOKED));
    if !force && !is_revoked && (hosts.has_guests || hosts.has_consignments) {
        return refuse(&format!(
            "it shares unfinished jobs with other hosts; `qyard host drain {}` lets them end",
            standing.name
        ));
    }
    if head != HostId::HERE {
        match dial::call::<()>(site, head, "/peer/leave", &force).await {
            Err(refusal) if !force && refusal.kind != RefusalKind::Forbidden => return refuse(&refusal.message),
            _ => {}
        }
    }
    amend(site, |record| {
        record.joined = None;
        Ok(())
    })
    .await
}

pub(crate) fn membership(site: &Site) -> Option<Membership> {
    let standing = site.standing();
    let (joined, listen) = (standing.record.joined.as_ref()?, listener::wanted(site, &standing)?);
    let trouble = match () {
        () if listener::address(site).is_none() => Some(format!("it cannot listen on {listen}; its log says why")),
        () if joined.certificate.ends_at < Time::now() => {
            Some("its certificate has expired; run `qyard cluster leave --force`, and join again".into())
        }
        () => locked(&site.cluster.head_trouble).clone().or_else(|| {
            let address = &standing.member(HostId::HERE)?.address;
            (*site.cluster.head_connections.borrow() == 0)
                .then(|| format!("the head has not connected to it at {address}"))
        }),
    };
    Some(Membership {
        head: joined.roster.members.get(&joined.roster.head)?.name,
        is_head: standing.is_head(),
        role: standing.member(HostId::HERE)?.role,
        listen,
        certificate_ends_at: joined.certificate.ends_at,
        trouble,
    })
}

/// Follows the head's roster, tells it where this host is, and renews the certificate in good time.
pub(super) async fn keep_in_touch(site: Arc<Site>) {
    let (mut standings, mut setups, mut pause) =
        (site.cluster.standing.subscribe(), site.setup.subscribe(), RETRY_EVERY.0);
    loop {
        let standing = standings.borrow_and_update().clone();
        let (Some(joined), Some(head)) = (&standing.record.joined, standing.head()) else {
            *locked(&site.cluster.head_trouble) = None;
            let _ = standings.changed().await;
            continue;
        };
        // After a failure the first answer comes at once, so that it is known that all is well again.
        let patience = if pause > RETRY_EVERY.0 { Duration::ZERO } else { CHECK_IN_EVERY };
        let result = tokio::select! {
            biased;
            _ = standings.changed() => continue,
            result = check_in(&site, joined, head, patience) => result,
            _ = setups.changed() => continue,
        };
        let trouble = result.err().map(|refusal| refusal.message);
        if trouble.as_ref().is_some_and(|trouble| trouble.contains(REVOKED)) {
            site.tell(Input::Revoked);
        }
        if std::mem::replace(&mut *locked(&site.cluster.head_trouble), trouble.clone()) != trouble {
            tracing::warn!("{}", trouble.as_deref().unwrap_or("the head answers again"));
        }
        if trouble.is_none() {
            pause = RETRY_EVERY.0;
            continue;
        }
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            () = site.cluster.sign_of(head) => {}
            _ = standings.changed() => {}
        }
        pause = (pause * 2).min(RETRY_EVERY.1);
    }
}

async fn check_in(site: &Arc<Site>, joined: &Joined, head: HostId, patience: Duration) -> Result<(), Refusal> {
    let (me, due_in) = (joined.me, joined.certificate.renew_at.since(Time::now()));
    let public_key = due_in.is_zero().then(|| trust::public_key(&joined.key)).transpose()?;
    let patience = patience.min(due_in);
    let News { roster, certificate } = match &joined.office {
        None => {
            let listen = listener::wanted(site, &site.standing());
            let request = CheckIn { roster_version: joined.roster.version, listen, public_key, patience };
            dial::call(site, head, "/peer/check-in", &request).await?
        }
        Some(office) => {
            let address = listener::wanted(site, &site.standing()).map(|listen| head::own_addresses(listen).remove(0));
            // Hosts hear of it on the connections that they have.
            let moved = amend(site, move |record| {
                let (roster, _) = record.of_head()?;
                if let Some((own, address)) =
                    roster.members.get_mut(&me).zip(address).filter(|(own, now)| own.address != *now)
                {
                    own.address = address;
                    roster.version += 1;
                }
                Ok(())
            });
            moved.await?;
            tokio::time::sleep(patience).await;
            let life = site.setup().config.cluster.certificate_life;
            let issue = |key: qyard_model::Bytes| trust::issue(&office.authority_key, &key, (me, HostRole::Full), life);
            News { roster: None, certificate: public_key.map(issue).transpose()? }
        }
    };
    let renewal = amend(site, move |record| {
        if let Some(joined) = record.joined.as_mut().filter(|joined| joined.me == me) {
            roster.into_iter().for_each(|roster| joined.roster = roster);
            if let Some(mut certificate) = certificate {
                // A clock that is ahead of the head's must not have it renewed without end.
                certificate.renew_at = certificate.renew_at.max(Time::now() + Duration::from_millis(500));
                joined.certificate = certificate;
            }
        }
        Ok(())
    });
    renewal.await
}
