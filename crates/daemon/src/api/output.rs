//! Streaming one attempt's output, in pieces, so that its size does not matter.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use qyard_host::output;
use qyard_model::api::{OutputQuery, TaskQuery};
use qyard_model::shepherd::AttemptId;
use qyard_model::{JobId, Refusal, Tasks};
use qyard_store::Reader;
use tokio::sync::broadcast::Receiver;

use super::{About, Answer, Caller, Pipe, streamed};
use crate::site::{Site, blocking};
use crate::views::Subject;

const PIECE_BYTES: u64 = 256 << 10;
/// A followed file is looked at often while it grows, and less often while it does not.
const LOOK_EVERY: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(200));

pub(super) async fn output(
    State(site): State<Arc<Site>>,
    Extension(caller): Caller,
    About(target, query): About<OutputQuery>,
) -> Answer<Response> {
    let commits = site.commits.subscribe();
    let found = site.read(move |site, reader| {
        let (job, tasks) = reader.resolve(caller, target)?;
        let subject = Subject::read(reader, job)?;
        let position =
            subject.single(tasks).ok_or_else(|| Refusal::invalid(format!("{target} is several tasks; name one")))?;
        let latest =
            subject.tasks(reader, Tasks::one(position), TaskQuery::default())?.pop().map_or(1, |task| task.attempt);
        let id = AttemptId { job, position, attempt: query.attempt.unwrap_or(latest) };
        if !(1..=latest).contains(&id.attempt) {
            return Err(Refusal::not_found(format!("{target} has no attempt {}; its latest is {latest}", id.attempt)));
        }
        let source = Source::find(site, reader, id, query)?;
        let file = output::open(&source.path).map_err(|error| Refusal::conflict(error.to_string()))?;
        Ok((id, source, file))
    });
    let (id, source, file) = found.await?;
    let follower = Follower { site, commits, id, query, source, file: file.map(Arc::new) };
    Ok(streamed("application/octet-stream", |pipe| follower.run(pipe)))
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Unstarted,
    Running,
    Over,
}

struct Source {
    path: PathBuf,
    stage: Stage,
}

impl Source {
    fn find(site: &Site, reader: &Reader, id: AttemptId, query: OutputQuery) -> Result<Self, Refusal> {
        let subject = Subject::read(reader, id.job)?;
        let task = subject
            .tasks(reader, Tasks::one(id.position), TaskQuery::default())?
            .pop()
            .filter(|task| task.attempt == id.attempt);
        // Until the attempt has started, a named file holds what was there before.
        let has_started = task.as_ref().is_none_or(|task| task.started_at.is_some());
        let named = subject.named_file(id.position, query.stream).filter(|_| has_started);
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
        Ok(Self { path: named.filter(|_| !kept.exists()).map_or(kept, |path| path.as_path().into()), stage })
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
    async fn run(mut self, pipe: Pipe) -> Result<(), Refusal> {
        let mut pause = LOOK_EVERY.0;
        loop {
            // The stage was read before the file, so once it is over nothing can be missed.
            let has_grown = self.send_new(&pipe).await.map_err(|error| Refusal::unavailable(error.to_string()))?;
            if !self.query.follow || self.source.stage == Stage::Over {
                return Ok(());
            }
            pause = if has_grown { LOOK_EVERY.0 } else { (pause * 2).min(LOOK_EVERY.1) };
            tokio::select! {
                () = tokio::time::sleep(pause), if self.source.stage == Stage::Running => {}
                () = change_of(self.id.job, &mut self.commits) => {
                    let (id, query) = (self.id, self.query);
                    self.source = self.site.read_committed(move |site, reader| Source::find(site, reader, id, query)).await?;
                }
            }
        }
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

/// Also returns if commits were missed.
async fn change_of(job: JobId, commits: &mut Receiver<Arc<[qyard_model::ledger::Job]>>) {
    while commits.recv().await.is_ok_and(|jobs| !jobs.is_empty() && jobs.iter().all(|changed| changed.id != job)) {}
}
