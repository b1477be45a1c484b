//! Streaming one attempt's output, in pieces, so that its size does not matter.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Query, State};
use axum::response::Response;
use qyard_host::accounts::Identity;
use qyard_host::errand::{Errand, Task};
use qyard_host::output;
use qyard_model::api::{OutputQuery, TaskQuery};
use qyard_model::shepherd::AttemptId;
use qyard_model::{
    GroupId, HostId, JobId, Reason, Refusal, RefusalKind, Role, Stream, TaskOf, Tasks, UserId, printable,
};
use qyard_store::Reader;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::sync::broadcast::Receiver;

use super::custody::custodian;
use super::{About, Answer, Caller, FromHost, Pipe, streamed};
use crate::cluster::dial;
use crate::cluster::errands::{self, Owner};
use crate::site::{Site, blocking, change_of};
use crate::views::Subject;

const PIECE_BYTES: u64 = 256 << 10;
/// A followed file is looked at often while it grows, and less often while it does not.
const LOOK_EVERY: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(200));

pub(super) async fn output(
    State(site): State<Arc<Site>>,
    caller: Caller,
    About(target, query): About<OutputQuery>,
) -> Answer<Response> {
    let commits = site.commits.subscribe();
    let found = site.read(move |site, reader| {
        let (job, tasks) = reader.resolve(caller.user(), target)?;
        let subject = Subject::read(site, reader, job)?;
        if !caller.actor.may(Role::Manager, subject.job.owner) {
            return Err(Refusal::forbidden(format!(
                "job {job} is another user's, so its output is not for you to read"
            )));
        }
        let position =
            subject.single(tasks).ok_or_else(|| Refusal::invalid(format!("{target} is several tasks; name one")))?;
        let latest =
            subject.tasks(reader, Tasks::one(position), TaskQuery::default())?.pop().map_or(1, |task| task.attempt);
        let id = AttemptId { job, position, attempt: query.attempt.unwrap_or(latest) };
        if !(1..=latest).contains(&id.attempt) {
            return Err(Refusal::not_found(format!("{target} has no attempt {}; its latest is {latest}", id.attempt)));
        }
        Ok((id, Source::find(site, reader, id, query)?))
    });
    let (id, source) = found.await?;
    answer(Follower { site, commits, id, query, source, file: None }).await
}

/// What a home asks of the host that has, or had, an attempt.
#[derive(serde::Serialize, serde::Deserialize)]
pub(super) struct GuestQuery {
    job: JobId,
    position: u32,
    attempt: u32,
    stream: Stream,
    offset: u64,
    follow: bool,
}

pub(super) async fn of_guest(
    State(site): State<Arc<Site>>,
    FromHost(home): FromHost,
    Query(asked): Query<GuestQuery>,
) -> Answer<Response> {
    let (GuestQuery { job, position, attempt, stream, offset, follow }, commits) = (asked, site.commits.subscribe());
    let query = OutputQuery { stream, attempt: Some(attempt), offset, follow };
    let found = site.read(move |site, reader| {
        for job in reader.guests_for(home, job, position)? {
            let task =
                Subject::read(site, reader, job)?.tasks(reader, Tasks::one(position), TaskQuery::default())?.pop();
            if task.is_some_and(|task| task.attempt == attempt && task.reason != Some(Reason::Returned)) {
                let id = AttemptId { job, position, attempt };
                return Ok((id, Source::find(site, reader, id, query)?));
            }
        }
        Err(Refusal::not_found(format!("{} no longer has it", site.standing().describe(HostId::HERE))))
    });
    let (id, source) = found.await?;
    answer(Follower { site, commits, id, query, source, file: None }).await
}

async fn answer(mut follower: Follower) -> Answer<Response> {
    if follower.source.only_as.is_none() && follower.source.elsewhere.is_none() {
        let path = follower.source.path.clone();
        follower.file = blocking(move || output::open(&path)).await.map_err(unreadable)?.map(Arc::new);
    }
    // Before the answer begins, so that a refusal can still be one.
    let reader = follower.start_reader().await?;
    Ok(streamed("application/octet-stream", |pipe| follower.run(reader, pipe)))
}

fn unreadable(error: impl ToString) -> Refusal {
    Refusal::conflict(error.to_string())
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Unstarted,
    Running,
    Over,
}

struct Source {
    path: PathBuf,
    /// Another user named the path, so it is opened only with that user's rights.
    only_as: Option<(UserId, GroupId)>,
    stage: Stage,
    elsewhere: Option<Elsewhere>,
}

#[derive(Clone, Copy)]
enum Elsewhere {
    /// It is running there, or its output has yet to be brought home. With whether it is known to have any.
    Custodian(HostId, bool),
    /// The file that it names is on the host that it was submitted on.
    Source(HostId, Owner),
}

/// Something else that reads the output.
enum Feed {
    Process(Child),
    Host(dial::Source),
}

impl Source {
    fn find(site: &Site, reader: &Reader, id: AttemptId, query: OutputQuery) -> Result<Self, Refusal> {
        let subject = Subject::read(site, reader, id.job)?;
        let task = subject
            .tasks(reader, Tasks::one(id.position), TaskQuery::default())?
            .pop()
            .filter(|task| task.attempt == id.attempt);
        // Until the attempt has started, a named file holds what was there before.
        let has_started = task.as_ref().is_none_or(|task| task.started_at.is_some());
        let (standing, earlier) = (site.standing(), if task.is_none() { custodian(reader, id)? } else { None });
        let host = task
            .as_ref()
            .map_or(standing.name_of(earlier.map_or(HostId::HERE, |(host, _)| host)), |task| task.host.as_deref());
        let named = subject
            .spec
            .file_here(TaskOf { job: id.job, position: id.position, host }, query.stream)
            .filter(|_| has_started);
        let is_undelivered = task.as_ref().is_some_and(|task| task.reason == Some(Reason::NotDelivered));
        let size = task
            .as_ref()
            .and_then(|task| if query.stream == Stream::Stdout { task.stdout_bytes } else { task.stderr_bytes });
        let has_output = size > Some(0);
        let stage = match task {
            Some(task) if !task.state.is_final() => {
                if has_started {
                    Stage::Running
                } else {
                    Stage::Unstarted
                }
            }
            _ => Stage::Over,
        };
        // An attempt from before `modify -o` has its output here still.
        let kept = output::path(&site.home, id, query.stream);
        let (named, job) = (named.filter(|_| !kept.exists()), &subject.job);
        let only_as = (named.is_some() && job.owner != site.owner).then_some((job.owner, job.group));
        let custody = if id.job.is_guest() || !has_started { None } else { custodian(reader, id)? };
        let is_away = site.setup().config.queues.get(&job.queue).is_none_or(|queue| queue.leads_away);
        let source = subject
            .spec
            .travel
            .as_ref()
            .map(|travel| travel.source)
            .filter(|source| *source != HostId::HERE && is_away);
        let is_common = subject.spec.has_common_file(query.stream);
        let elsewhere = match custody {
            Some((host, true)) if !(is_common && source.is_none()) => Some(Elsewhere::Custodian(host, false)),
            Some((host, false)) if is_undelivered && !kept.exists() => Some(Elsewhere::Custodian(host, has_output)),
            Some(_) if named.is_some() => source.map(|source| Elsewhere::Source(source, (job.owner, job.group))),
            Some((host, _)) if (is_away || host != HostId::HERE) && size != Some(0) && !kept.exists() => {
                Some(Elsewhere::Custodian(host, has_output))
            }
            _ => None,
        };
        Ok(Self { path: named.map_or(kept, |path| path.as_path().into()), only_as, stage, elsewhere })
    }
}

struct Follower {
    site: Arc<Site>,
    commits: Receiver<Arc<[qyard_model::ledger::Job]>>,
    id: AttemptId,
    query: OutputQuery,
    source: Source,
    file: Option<Arc<File>>,
}

impl Follower {
    async fn run(mut self, mut reader: Option<Feed>, pipe: Pipe) -> Result<(), Refusal> {
        let mut pause = LOOK_EVERY.0;
        loop {
            match reader.take() {
                Some(Feed::Process(reader)) => return self.relay(reader, pipe).await,
                Some(Feed::Host(source)) => return pass_on(source, pipe).await,
                None => {}
            }
            // The stage was read before the file, so once it is over nothing can be missed.
            let has_grown = self.send_new(&pipe).await.map_err(|error| Refusal::unavailable(error.to_string()))?;
            if !self.query.follow || self.source.stage == Stage::Over {
                return Ok(());
            }
            pause = if has_grown { LOOK_EVERY.0 } else { (pause * 2).min(LOOK_EVERY.1) };
            tokio::select! {
                () = tokio::time::sleep(pause), if self.source.stage == Stage::Running => {}
                () = change_of(self.id.job, &mut self.commits) => {
                    self.find_again().await?;
                    reader = self.start_reader().await?;
                }
            }
        }
    }

    async fn find_again(&mut self) -> Result<(), Refusal> {
        let (id, query) = (self.id, self.query);
        self.source = self.site.read_committed(move |site, reader| Source::find(site, reader, id, query)).await?;
        Ok(())
    }

    async fn start_reader(&mut self) -> Result<Option<Feed>, Refusal> {
        let (AttemptId { job, position, attempt }, OutputQuery { stream, offset, follow, .. }) = (self.id, self.query);
        if let Some(Elsewhere::Custodian(host, _)) = self.source.elsewhere {
            let query = GuestQuery { job, position, attempt, stream, offset, follow };
            match dial::stream(&self.site, host, "/peer/output", &query, Body::empty()).await {
                // It has been brought home meanwhile.
                Err(refusal) if refusal.kind == RefusalKind::NotFound => self.find_again().await?,
                result => return result.map(|body| Some(Feed::Host(dial::source_of(body)))),
            }
        }
        match self.source.elsewhere {
            Some(Elsewhere::Custodian(host, true)) => {
                Err(unreadable(format!("its output was left on {}, and is gone", self.site.standing().describe(host))))
            }
            Some(Elsewhere::Source(host, owner)) => {
                let task = Task::Read { path: self.source.path.clone().into(), offset };
                Ok(Some(Feed::Host(errands::run_at(&self.site, host, owner, task, errands::nothing()).await?)))
            }
            _ => Ok(self.start_process().await?.map(Feed::Process)),
        }
    }

    /// If the file is only for its owner to open: a process of theirs that has opened it.
    async fn start_process(&self) -> Result<Option<Child>, Refusal> {
        let Some((owner, group)) = self.source.only_as else { return Ok(None) };
        let identity = Some(Identity::new(&*self.site.directory.account(owner).await?, group));
        let task = Task::Read { path: self.source.path.clone().into(), offset: self.query.offset };
        let (command, input) = Errand { identity, task }.command();
        let mut reader =
            Command::from(command).stdout(Stdio::piped()).kill_on_drop(true).spawn().map_err(unreadable)?;
        if let Some((stdin, stdout)) = reader.stdin.as_mut().zip(reader.stdout.as_mut())
            && stdin.write_all(&input).await.is_ok()
            && stdout.read_u8().await.is_ok()
        {
            return Ok(Some(reader));
        }
        let said = reader.wait_with_output().await.map_err(unreadable)?.stderr;
        Err(unreadable(printable(said.strip_prefix(b"qyard: ").unwrap_or(&said).trim_ascii())))
    }

    async fn relay(mut self, mut reader: Child, pipe: Pipe) -> Result<(), Refusal> {
        let mut stdout = reader.stdout.take().expect("it was piped");
        loop {
            // With its input closed, it goes to the end of the file and exits.
            reader.stdin.take_if(|_| !self.query.follow || self.source.stage == Stage::Over);
            let mut piece = Vec::with_capacity(64 << 10);
            tokio::select! {
                count = stdout.read_buf(&mut piece) => match count.map_err(unreadable)? {
                    0 => break,
                    _ => pipe.send(piece).await,
                },
                () = change_of(self.id.job, &mut self.commits), if reader.stdin.is_some() => self.find_again().await?,
            }
        }
        let status = reader.wait().await.map_err(unreadable)?;
        status.success().then_some(()).ok_or_else(|| unreadable(format!("its reader ended with {status}")))
    }

    /// Sends up to the file's present end, even if the job writes faster than the client reads.
    async fn send_new(&mut self, pipe: &Pipe) -> std::io::Result<bool> {
        let (known, path) = (self.file.clone(), self.source.path.clone());
        let look = blocking(move || {
            let file = match known {
                None => output::open(&path)?.map(Arc::new),
                known => known,
            };
            file.map(|file| file.metadata().map(|found| (file, found.len()))).transpose()
        });
        let Some((file, size)) = look.await? else { return Ok(false) };
        let began_at = self.query.offset;
        while self.query.offset < size {
            let (file, offset) = (file.clone(), self.query.offset);
            let piece = blocking(move || {
                let mut piece = vec![0; (size - offset).min(PIECE_BYTES) as usize];
                file.read_at(&mut piece, offset).map(|count| (piece.truncate(count), piece).1)
            });
            let piece = piece.await?;
            if piece.is_empty() {
                break;
            }
            self.query.offset += piece.len() as u64;
            pipe.send(piece).await;
        }
        self.file = Some(file);
        Ok(self.query.offset > began_at)
    }
}

async fn pass_on(mut source: dial::Source, pipe: Pipe) -> Result<(), Refusal> {
    loop {
        let mut piece = Vec::with_capacity(64 << 10);
        match source.read_buf(&mut piece).await.map_err(unreadable)? {
            0 => return Ok(()),
            _ => pipe.send(piece).await,
        }
    }
}
