//! What hosts ask of each other about the tasks that they share. A host never names a path or a
//! user here: the home takes both from the job, and only for the task's custodian.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Query, State};
use qyard_host::errand::Task;
use qyard_host::output::{self, Witness};
use qyard_model::api::Why;
use qyard_model::ledger::Job;
use qyard_model::shepherd::AttemptId;
use qyard_model::{HostId, Refusal, RefusalKind, ShepherdId, Spec, Stream, TaskOf, Tasks, limits};
use qyard_store::Reader;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio_util::io::SyncIoBridge;

use super::{Answer, Caller, FromHost, Sent, malformed};
use crate::cluster::dial::{self, Source};
use crate::cluster::errands;
use crate::cluster::transfer::{Item, Transfer, staged_paths};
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
    // A task of its own, so that what has been done is recorded even if the host hangs up.
    let work =
        tokio::spawn(
            async move { serve(site, (job, spec), (id, host), (item, stream.unwrap_or_default()), input).await },
        );
    let given = work.await.expect("it neither panics nor is cancelled").map_err(|refusal| match refusal.kind {
        // To the asking host, that kind would mean that this one is away.
        RefusalKind::Unreachable => Refusal::unavailable(refusal.message),
        _ => refusal,
    });
    Ok(dial::body_of(given?))
}

async fn serve(
    site: Arc<Site>,
    (job, spec): (Job, Spec),
    (id, host): (AttemptId, HostId),
    (item, stream): (Item, Stream),
    mut input: Source,
) -> Result<Source, Refusal> {
    let (folder, umask, paths) = (spec.folder.clone(), spec.umask, staged_paths(&spec, job.id, id.position, item));
    let source = spec.travel.as_ref().map_or(HostId::HERE, |travel| travel.source);
    let at_source = async |task, input| errands::run_at(&site, source, (job.owner, job.group), task, input).await;
    let unwritable = |error: std::io::Error| Refusal::conflict(error.to_string());
    let standing = site.standing();
    let task = TaskOf { job: job.id, position: id.position, host: standing.name_of(host) };
    let file = |stream| spec.named_file(task, stream).ok_or_else(|| Refusal::invalid("the job names no such file"));
    match item {
        Item::StagedIn => return at_source(Task::Pack { folder, paths, may_be_missing: false }, input).await,
        Item::StagedOut => return at_source(Task::Unpack { folder, paths, is_new: false, umask }, input).await,
        Item::Relay => {
            let of_command = spec.input.clone().ok_or_else(|| Refusal::invalid("the job reads no command"))?;
            return at_source(Task::RelayNear(of_command), input).await;
        }
        Item::Kept => {
            // A job is ended a moment after it has passed the limit, and not at it.
            let (most, home) =
                (site.setup().config.keep_per_user.map_or(u64::MAX, |most| most.saturating_mul(2)), site.home.clone());
            blocking(move || output::receive(&home, id, stream, SyncIoBridge::new(input), most))
                .await
                .map_err(unwritable)?;
        }
        Item::Named if spec.empties_own_file(stream, id.attempt) => {
            at_source(Task::Write { path: file(stream)?, append: false, umask }, input).await?;
        }
        Item::Named | Item::Apology => {
            let (_turn, witness) = (site.cluster.turn_at(id).await, Witness::of_delivery(&site.home, id, stream));
            if witness.has_seen() {
                tokio::io::copy(&mut input, &mut tokio::io::sink()).await.map_err(unwritable)?;
            } else if item == Item::Named {
                at_source(Task::Write { path: file(stream)?, append: true, umask }, input).await?;
            } else {
                site.tell(Input::LeftBehind(Box::new(job.clone()), id.position, errands::words(input).await?));
            }
            witness.record().map_err(unwritable)?;
        }
        Item::Emptying => {
            // No task has an attempt 0, so that stands for the job as a whole.
            let _turn = site.cluster.turn_at(AttemptId { position: 0, attempt: 0, ..id }).await;
            for stream in Stream::BOTH.into_iter().filter(|stream| spec.empties_common_file(*stream)) {
                let witness = Witness::of_emptying(&site.home, job.id, stream);
                if !witness.has_seen() {
                    // If it surely did not happen the tasks add to what is there. If it yet may, they have to wait.
                    let failure = at_source(Task::Empty(file(stream)?), errands::nothing()).await.err();
                    failure.filter(|refusal| refusal.kind == RefusalKind::Interrupted).map_or(Ok(()), Err)?;
                    witness.record().map_err(unwritable)?;
                }
            }
        }
    }
    Ok(errands::nothing())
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
