//! What hosts ask of each other about the tasks that they share. A host never names a path or a
//! user here: the home takes both from the job, and only for the task's custodian.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Query, State};
use qyard_host::errand::Task;
use qyard_host::output;
use qyard_model::api::Why;
use qyard_model::shepherd::AttemptId;
use qyard_model::{HostId, Refusal, RefusalKind, ShepherdId, Tasks, limits};
use qyard_store::Reader;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio_util::io::SyncIoBridge;

use super::{Answer, Caller, FromHost, Sent, malformed};
use crate::cluster::transfer::{Item, Transfer, staged_paths};
use crate::cluster::{dial, errands};
use crate::engine::Input;
use crate::site::{Site, blocking};
use crate::views::Subject;

/// The host that has the attempt, and whether it is still open there; or the one that had it.
pub(super) fn custodian(reader: &Reader, id: AttemptId) -> Result<Option<(HostId, bool)>, Refusal> {
    let task = Tasks::one(id.position);
    if let Some(span) = reader.spans(id.job, task, 1, |span| span.attempt == id.attempt)?.pop() {
        let custody = span.place.shepherd().map(|lane| reader.custodian(lane)).transpose()?.flatten();
        return Ok(custody.map(|(host, _)| (host, true)));
    }
    let endings = reader
        .standing_endings(id.job, task, 1, |_| true)?
        .into_iter()
        .chain(reader.earlier_attempts(id.job, id.position)?);
    Ok(endings.into_iter().find(|ending| ending.attempt == id.attempt).map(|ending| (ending.host, false)))
}

pub(super) async fn transfer(
    State(site): State<Arc<Site>>,
    FromHost(host): FromHost,
    Query(Transfer { job, position, attempt, item, stream }): Query<Transfer>,
    body: Body,
) -> Answer<Body> {
    let id = AttemptId { job, position, attempt };
    let subject = site.read_committed(move |site, reader| {
        let subject = Subject::read(site, reader, job)?;
        let may_be_over = matches!(item, Item::Kept | Item::Apology);
        match custodian(reader, id)? {
            Some((custodian, is_open)) if custodian == host && (is_open || may_be_over) && !job.is_guest() => {
                Ok(subject)
            }
            _ => Err(Refusal::forbidden(format!(
                "{} does not have that task of job {job}",
                site.standing().describe(host)
            ))),
        }
    });
    let (Subject { job, spec, .. }, input) = (subject.await?, dial::source_of(body));
    let (folder, umask, stream) = (spec.folder.clone(), spec.umask, stream.unwrap_or_default());
    let task = match item {
        Item::Kept => {
            // A job is ended a moment after it has passed the limit, and not at it.
            let most = site.setup().config.keep_per_user.map_or(u64::MAX, |most| most.saturating_mul(2));
            let kept = blocking(move || output::receive(&site.home, id, stream, SyncIoBridge::new(input), most)).await;
            return Ok(kept.map(|()| Body::empty()).map_err(|error| Refusal::conflict(error.to_string()))?);
        }
        Item::Apology => {
            site.tell(Input::LeftBehind(Box::new(job), position, errands::words(input).await?));
            return Ok(Body::empty());
        }
        Item::StagedIn => {
            Task::Pack { folder, paths: staged_paths(&spec, job.id, position, item), may_be_missing: false }
        }
        Item::StagedOut => {
            Task::Unpack { folder, paths: staged_paths(&spec, job.id, position, item), is_new: false, umask }
        }
        Item::Relay => Task::RelayNear(spec.input.clone().ok_or_else(|| Refusal::invalid("the job reads no command"))?),
        Item::Named => {
            let path = spec
                .named_file(job.id, position, stream)
                .ok_or_else(|| Refusal::invalid("the job names no such file"))?;
            Task::Write { path, append: attempt > 1 || spec.has_common_file(stream), umask }
        }
    };
    let source = spec.travel.map_or(HostId::HERE, |travel| travel.source);
    let given = errands::run_at(&site, source, (job.owner, job.group), task, input).await.map_err(|refusal| {
        match refusal.kind {
            // To the asking host, that kind would mean that this one is away.
            RefusalKind::Unreachable => Refusal::unavailable(refusal.message),
            _ => refusal,
        }
    });
    Ok(dial::body_of(given?))
}

/// For the home of a job that was submitted here. The first line is the task, and the rest its input.
pub(super) async fn errand(State(site): State<Arc<Site>>, _: FromHost, caller: Caller, body: Body) -> Answer<Body> {
    let (mut input, mut line) = (BufReader::new(dial::source_of(body)), Vec::new());
    (&mut input).take(limits::MESSAGE_BYTES as u64).read_until(b'\n', &mut line).await.map_err(malformed)?;
    match serde_json::from_slice(&line).map_err(malformed)? {
        Task::Run { .. } | Task::Remove(_) | Task::Look(_) | Task::RelayFar(_) => {
            Err(Refusal::forbidden("that is no errand for another host").into())
        }
        task => Ok(dial::body_of(errands::run(&site, (caller.user(), caller.group), task, Box::new(input)).await?)),
    }
}

pub(super) async fn why(
    State(site): State<Arc<Site>>,
    FromHost(home): FromHost,
    Sent(lane): Sent<ShepherdId>,
) -> Answer<Json<Option<Why>>> {
    let mut why = site.ask(|reply| Input::WhyHere(home, lane, reply)).await?;
    why.iter_mut().for_each(|why| site.standing().localize(&mut why.message));
    Ok(Json(why))
}
