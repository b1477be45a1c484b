//! Submitting, listing, showing and changing jobs.

use std::ops::ControlFlow;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use qyard_model::api::{
    Action, After, Control, ControlResult, JobOptions, Listing, Prune, Pruned, Submission, Submitted, TaskQuery,
    TaskRow, Why,
};
use qyard_model::config::Config;
use qyard_model::{HostId, JobId, JobRef, Refusal, Role, printable};
use qyard_store::{Filter, Reader};

use super::{About, Answer, Caller, JSON_LINES, PAGE_BYTES, Sent, push_line, streamed};
use crate::cluster::{Standing, dial};
use crate::engine::{Admission, Chosen, Input};
use crate::site::{Site, blocking};
use crate::views::{self, Subject, Viewer};

pub(super) async fn submit(
    State(site): State<Arc<Site>>,
    caller: Caller,
    Sent(submission): Sent<Submission>,
) -> Answer<(StatusCode, Json<Submitted>)> {
    let (config, standing) = (site.setup().config.clone(), site.standing());
    check_dependencies(&standing, &caller, &submission.options)?;
    if caller.source != HostId::HERE {
        check_reach(&config, &standing.name, &submission)?;
    }
    let admission =
        Admission::new(&config, caller.actor.account, caller.group, submission, (caller.source, &standing))?;
    let id = site.ask(|reply| Input::Submit(Box::new(admission), reply)).await?;
    Ok((StatusCode::CREATED, Json(Submitted { id: standing.id(id) })))
}

/// A job's home holds its dependencies, so they must be of that home.
fn check_dependencies(standing: &Standing, caller: &Caller, options: &JobOptions) -> Result<(), Refusal> {
    for After { id, .. } in options.after.iter().flatten() {
        let is_of_head =
            id.host.is_none() && id.jobs != JobRef::Last && standing.suffix.is_some() && !caller.names_this_host;
        if is_of_head || standing.check_is_own(*id).is_err() {
            let here = &standing.name;
            return Err(Refusal::invalid(format!(
                "a job of {here} can wait only for other jobs of {here}, and {id} is not one"
            )));
        }
    }
    Ok(())
}

/// A queue that runs its jobs itself reaches nothing of the host that they were submitted on.
fn check_reach(config: &Config, here: &str, submission: &Submission) -> Result<(), Refusal> {
    let queue = &config.queues[&config.queue_to_enter(submission.queue.as_deref())?];
    let cannot = match () {
        () if queue.leads_away => return Ok(()),
        () if submission.input.is_some() => "reads no terminal or standard input of another host",
        () if submission.options.stages() => "stages no files",
        () => return Ok(()),
    };
    Err(Refusal::conflict(format!(
        "queue {} of {here} {cannot}; the cluster queue does, with --class {here}",
        queue.name
    )))
}

pub(super) async fn control(
    State(site): State<Arc<Site>>,
    caller: Caller,
    Sent(Control { jobs, action }): Sent<Control>,
) -> Answer<Json<ControlResult>> {
    let (chosen, standing) = (caller.choose(&site, jobs, Role::Operator).await?, site.standing());
    if let Action::Modify(options) = &action {
        check_dependencies(&standing, &caller, options)?;
    }
    let mut result = site.ask(|reply| Input::Control(chosen, action, reply)).await?;
    result.refused.iter_mut().for_each(|refusal| standing.localize(&mut refusal.message));
    Ok(Json(ControlResult { host: standing.suffix, ..result }))
}

pub(super) async fn prune(
    State(site): State<Arc<Site>>,
    caller: Caller,
    Sent(prune): Sent<Prune>,
) -> Answer<Json<Pruned>> {
    let mut chosen = caller.choose(&site, prune.jobs, Role::Manager).await?;
    chosen.filter.ended_before = prune.ended_before;
    let mut total = Pruned::default();
    loop {
        let batch = site.ask(|reply| Input::Prune(chosen.clone(), reply)).await;
        // Even if the commit failed: the room that this makes may be what it lacked.
        let home = site.home.clone();
        blocking(move || qyard_host::output::empty_trash(&home))
            .await
            .map_err(|error| Refusal::unavailable(error.to_string()))?;
        let (pruned, is_more) = batch?;
        total = Pruned { jobs: total.jobs + pruned.jobs, ..pruned };
        if !is_more {
            return Ok(Json(total));
        }
    }
}

pub(super) async fn show(
    State(site): State<Arc<Site>>,
    caller: Caller,
    About(target, NoQuery {}): About<NoQuery>,
) -> Answer<Response> {
    let json = site.read(move |site, reader| {
        let (job, tasks) = reader.resolve(caller.user(), target)?;
        let viewer = Viewer::new(site, &caller.actor);
        Subject::read_for(&viewer, reader, job)?.detail(&viewer, reader, tasks)
    });
    Ok(([(header::CONTENT_TYPE, "application/json")], json.await?).into_response())
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NoQuery {}

pub(super) async fn why(
    State(site): State<Arc<Site>>,
    caller: Caller,
    About(target, NoQuery {}): About<NoQuery>,
) -> Answer<Json<Why>> {
    let (id, _) = site.read(move |_, reader| Ok(reader.resolve(caller.user(), target)?)).await?;
    let standing = site.standing();
    if let Some((mut why, custody)) = site.ask(|reply| Input::Why(id, reply)).await? {
        standing.localize(&mut why.message);
        if let Some((host, lane)) = custody
            && let Ok(Some(there)) = dial::call::<Option<Why>>(&site, host, "/peer/why", &lane).await
        {
            let message = format!("on {}, {}", standing.describe(host), printable(there.message.as_bytes()));
            why = Why { message, state: why.state, ..there };
        }
        return Ok(Json(Why { id: standing.id(id), ..why }));
    }
    let state = site.read_committed(move |site, reader| Subject::read(site, reader, id)).await?.job.state;
    let id = standing.id(id);
    let message = format!("it waits for nothing; `qyard show {id}` has the rest");
    Ok(Json(Why { id, state, blocker: None, message, position: None, expected_start: None }))
}

pub(super) async fn tasks(
    State(site): State<Arc<Site>>,
    caller: Caller,
    About(target, query): About<TaskQuery>,
) -> Answer<Json<Vec<TaskRow>>> {
    let rows = site.read(move |site, reader| {
        let (job, tasks) = reader.resolve(caller.user(), target)?;
        Subject::read_for(&Viewer::new(site, &caller.actor), reader, job)?.tasks(reader, tasks, query)
    });
    Ok(Json(rows.await?))
}

/// The ranges of ids that a list has yet to read.
type Remaining = Vec<(JobId, JobId)>;

pub(super) async fn list(
    State(site): State<Arc<Site>>,
    caller: Caller,
    Sent(listing): Sent<Listing>,
) -> Answer<Response> {
    let chosen = Arc::new(caller.choose_to_list(&site, listing.jobs).await?);
    let first = site.read({
        let chosen = chosen.clone();
        move |site, reader| next_page(site, reader, &chosen, ranges(reader, &chosen, listing.latest_finished)?)
    });
    let (mut page, mut remaining) = first.await?;
    Ok(streamed(JSON_LINES, |pipe| async move {
        while !remaining.is_empty() {
            let chosen = chosen.clone();
            let next = site.read_committed(move |site, reader| next_page(site, reader, &chosen, remaining));
            (page, remaining) = tokio::join!(next, pipe.send(page)).0?;
        }
        pipe.send(page).await;
        if chosen.ids.is_empty() && site.standing().is_in_cluster() {
            let guests = site.read_committed(move |site, reader| {
                let mut page = Vec::new();
                views::each_guest(&Viewer::new(site, &chosen.actor), reader, &chosen.filter, |row| {
                    push_line(&mut page, row)
                })
                .map(|()| page)
            });
            pipe.send(guests.await?).await;
        }
        Ok(())
    }))
}

/// The ids are fixed at the start, so that a job that ends while the list is read stays in it.
fn ranges(reader: &Reader, chosen: &Chosen, latest_finished: Option<u32>) -> Result<Remaining, Refusal> {
    let caller = chosen.actor.account.user;
    let selected = reader.select_all(caller, &chosen.ids)?;
    let Some(count) = latest_finished else { return Ok(selected.ranges) };
    let mut ids = Vec::new();
    reader.scan_latest_finished(
        &Filter { owner: chosen.filter.owner.or(Some(caller)), ..chosen.filter.clone() },
        |listed| {
            if ids.len() == count as usize {
                return ControlFlow::Break(());
            }
            ids.extend(selected.contains(listed.job.id).then_some(listed.job.id));
            ControlFlow::Continue(())
        },
    )?;
    ids.extend(reader.unfinished()?.into_iter().filter(|job| selected.contains(*job)));
    ids.sort();
    Ok(JobId::runs(&ids).collect())
}

fn next_page(
    site: &Site,
    reader: &Reader,
    chosen: &Chosen,
    mut remaining: Remaining,
) -> Result<(Vec<u8>, Remaining), Refusal> {
    let (mut page, mut next, viewer) = (Vec::new(), None, Viewer::new(site, &chosen.actor));
    reader.scan(&remaining, &chosen.filter, |listed| {
        if page.len() >= PAGE_BYTES {
            next = Some(listed.job.id);
            return ControlFlow::Break(());
        }
        push_line(&mut page, &views::row(&viewer, &listed));
        ControlFlow::Continue(())
    })?;
    let Some(next) = next else { return Ok((page, Vec::new())) };
    remaining.retain(|(_, high)| *high >= next);
    remaining[0].0 = next;
    Ok((page, remaining))
}
