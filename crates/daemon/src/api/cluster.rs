//! Requests about the cluster and its hosts, from users and from the hosts themselves.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use qyard_model::api::{
    ClusterChange, HostAction, HostChange, HostRow, HostStanding, HostState, Invitation, Invite, Membership,
    Reconfiguration,
};
use qyard_model::cluster::HostRole;
use qyard_model::config::{Edit, Section};
use qyard_model::{CLUSTER_QUEUE, DEFAULT_QUEUE, HostId, Refusal, Role};

use super::config::reconfigure;
use super::{Answer, Caller, FromHost, Peer, Sent};
use crate::cluster::{head, member};
use crate::engine::Input;
use crate::site::Site;

const DEFAULT_KEY: &str = "default-queue";

pub(super) async fn change(
    State(site): State<Arc<Site>>,
    caller: Caller,
    Sent(change): Sent<ClusterChange>,
) -> Answer<Json<Option<Membership>>> {
    caller.require(Role::Owner, "start, join or leave a cluster")?;
    // A task of its own, which goes on to the end even if the caller hangs up.
    let work = tokio::spawn(async move {
        match change {
            ClusterChange::Init { name, listen } => {
                member::check_is_alone(&site)?;
                edit(&site, &caller, cluster_queue(&site)?, true).await?;
                member::init(&site, name, listen).await?;
                edit(&site, &caller, cluster_queue(&site)?, false).await?;
            }
            ClusterChange::Join { token, name, listen, force } => {
                member::check_is_alone(&site)?;
                if !force && site.ask(Input::Sync).await?.unfinished_jobs > 0 {
                    return Err(Refusal::conflict(
                        "this host has unfinished jobs, and their plain ids would then mean jobs of the head, also to \
                         scripts and commands that are running; let them end, or join with --force",
                    ));
                }
                member::join(&site, &token, name, listen).await?;
            }
            ClusterChange::Leave { force } => {
                let (was_head, config) = (site.standing().is_head(), site.setup().config.clone());
                member::leave(&site, force).await?;
                // The queue stays, as it may have jobs, and now has one host.
                if was_head
                    && config.default_queue == config.find_queue(Some(CLUSTER_QUEUE)).ok()
                    && config.find_queue(Some(DEFAULT_QUEUE)).is_ok()
                {
                    edit(&site, &caller, vec![(Section::Site, Edit::Unset(DEFAULT_KEY.into()))], false).await?;
                }
            }
        }
        Ok::<_, Refusal>(member::membership(&site))
    });
    Ok(Json(work.await.expect("it neither panics nor is cancelled")?))
}

/// The edits that make the cluster queue, and make it the default.
fn cluster_queue(site: &Site) -> Result<Vec<(Section, Edit)>, Refusal> {
    let (config, section) = (site.setup().config.clone(), Section::Queue(CLUSTER_QUEUE.into()));
    let mut edits = match config.find_queue(Some(CLUSTER_QUEUE)).map(|id| &config.queues[&id]) {
        Ok(queue) if queue.spread.is_some() => Vec::new(),
        Ok(_) => {
            return Err(Refusal::conflict(format!(
                "there is a queue {CLUSTER_QUEUE} already; delete it, or set hosts=all on it"
            )));
        }
        Err(_) => vec![(section.clone(), Edit::Create), (section, Edit::Set("hosts".into(), "all".into()))],
    };
    edits.push((Section::Site, Edit::Set(DEFAULT_KEY.into(), CLUSTER_QUEUE.into())));
    Ok(edits)
}

async fn edit(site: &Arc<Site>, caller: &Caller, edits: Vec<(Section, Edit)>, dry_run: bool) -> Result<(), Refusal> {
    let result = reconfigure(site, caller, Reconfiguration { replace: None, edits, dry_run }).await?;
    result.problems.first().map_or(Ok(()), |problem| Err(Refusal::conflict(problem.to_string())))
}

pub(super) async fn invite(
    State(site): State<Arc<Site>>,
    caller: Caller,
    Sent(invite): Sent<Invite>,
) -> Answer<Json<Invitation>> {
    caller.require(Role::Owner, "invite a host")?;
    Ok(Json(head::invite(&site, invite).await?))
}

pub(super) async fn hosts(State(site): State<Arc<Site>>, _: Caller) -> Answer<Json<Vec<HostRow>>> {
    let (mut standings, standing) = (site.ask(Input::Hosts).await?.standings, site.standing());
    if !standing.is_head() {
        // Only the head is in touch with all, so any other host speaks for itself.
        let (load, capacity) = (site.ask(Input::Sync).await?, (*site.setup().capacity).clone());
        let reason = standing.member(HostId::HERE).and_then(|member| member.drained.clone()).or(load.trouble);
        let state = if reason.is_some() { HostState::Draining } else { HostState::Up };
        let tasks = standings.get(&HostId::HERE).map_or(0, |own| own.tasks);
        standings = [(
            HostId::HERE,
            HostStanding { state, reason, capacity, cpus_in_use: load.cpus_in_use, free: load.free, tasks },
        )]
        .into();
    }
    let rows = standings.into_iter().filter_map(|(host, row)| {
        let member = standing.member(host);
        Some(HostRow {
            name: standing.name_of(host)?.into(),
            role: member.map_or(HostRole::Full, |member| member.role),
            is_head: standing.head() == Some(host),
            address: member.map(|member| member.address.clone()),
            standing: row,
        })
    });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by(|a, b| (b.is_head, &a.name).cmp(&(a.is_head, &b.name)));
    Ok(Json(rows))
}

pub(super) async fn change_hosts(
    State(site): State<Arc<Site>>,
    caller: Caller,
    Sent(change): Sent<HostChange>,
) -> Answer<Json<()>> {
    match change.action {
        HostAction::Forget { .. } => caller.require(Role::Manager, "forget a host")?,
        _ => caller.require(Role::Operator, "drain or resume a host")?,
    }
    let by = if site.is_shared { caller.actor.account.name.clone() } else { "hand".into() };
    Ok(Json(head::change_hosts(&site, change, by).await?))
}

pub(super) async fn join(
    State(site): State<Arc<Site>>,
    Extension(peer): Extension<Peer>,
    Sent(application): Sent<head::Application>,
) -> Answer<Json<head::Admission>> {
    let from = peer.address().ok_or_else(|| Refusal::forbidden("that request is only for other hosts"))?;
    Ok(Json(head::admit(&site, application, from).await?))
}

pub(super) async fn check_in(
    State(site): State<Arc<Site>>,
    FromHost(host): FromHost,
    Extension(peer): Extension<Peer>,
    Sent(request): Sent<head::CheckIn>,
) -> Answer<Json<head::News>> {
    Ok(Json(head::check_in(&site, host, peer.address(), request).await?))
}

pub(super) async fn leave(
    State(site): State<Arc<Site>>,
    FromHost(host): FromHost,
    Sent(force): Sent<bool>,
) -> Answer<Json<()>> {
    let hosts = site.standing().member(host).map(|member| member.name).into_iter().collect();
    Ok(Json(
        head::change_hosts(&site, HostChange { hosts, action: HostAction::Forget { force } }, "itself".into()).await?,
    ))
}
