//! Waiting for jobs to end. It sleeps between commits and reads only what they changed.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use qyard_model::api::{Progress, Selection};
use qyard_model::ledger::{Job, Scope};
use qyard_model::{JobId, Refusal, Role, Tally};
use qyard_store::{Filter, Reader, Selected};
use tokio::sync::broadcast::Receiver;
use tokio::time::{Instant, sleep_until};

use super::{Answer, Caller, JSON_LINES, Pipe, Sent, push_line, streamed};
use crate::site::Site;

const PROGRESS_EVERY: Duration = Duration::from_millis(100);
const UNSUCCESSFUL_NAMED: usize = 10;

pub(super) async fn wait(
    State(site): State<Arc<Site>>,
    caller: Caller,
    Sent(selection): Sent<Selection>,
) -> Answer<Response> {
    if !selection.states.is_empty() {
        return Err(Refusal::invalid("a wait cannot select by state, since that is what changes").into());
    }
    let chosen = caller.choose(&site, selection, Role::User).await?;
    let filter = chosen.filter.clone();
    let commits = site.commits.subscribe();
    let selected = site.read(move |_, reader| {
        let selected = reader.select_all(caller.user(), &chosen.ids)?;
        let mut is_mistyped = chosen.filter.name.is_some();
        if is_mistyped {
            reader.scan(&selected.ranges, &chosen.filter, |_| {
                is_mistyped = false;
                ControlFlow::Break(())
            })?;
        }
        if is_mistyped { Err(Refusal::not_found("no job has that name")) } else { Ok(selected) }
    });
    let selected = selected.await?;
    let waiter = Waiter {
        site,
        commits,
        awaited: Arc::new(Awaited { selected, filter }),
        open: HashMap::new(),
        progress: Progress::default(),
    };
    Ok(streamed(JSON_LINES, |pipe| waiter.run(pipe)))
}

struct Awaited {
    selected: Selected,
    filter: Filter,
}

enum Finding {
    Unfinished(HashMap<JobId, Tally>),
    Done(Progress),
}

impl Awaited {
    /// Each matching job's tally, of only the tasks that are awaited.
    fn tallies(&self, reader: &Reader, unfinished: bool) -> Result<Vec<(JobId, Tally)>, Refusal> {
        let mut found = Vec::new();
        reader.scan(&self.selected.ranges, &Filter { unfinished, ..self.filter.clone() }, |listed| {
            found.push((listed.job.id, listed.job.tally));
            ControlFlow::Continue(())
        })?;
        for (job, tally) in &mut found {
            if let Some(scope) = self.partial_scope(*job) {
                *tally = reader.tally(scope)?;
            }
        }
        Ok(found)
    }

    fn partial_scope(&self, job: JobId) -> Option<&Scope> {
        self.selected.named.get(&job).filter(|scope| !scope.is_whole())
    }

    fn look(&self, reader: &Reader) -> Result<Finding, Refusal> {
        let open: HashMap<_, _> =
            self.tallies(reader, true)?.into_iter().filter(|(_, tally)| tally.unfinished() > 0).collect();
        if !open.is_empty() {
            return Ok(Finding::Unfinished(open));
        }
        let tallies = self.tallies(reader, false)?;
        if let Some(job) = self.selected.named.keys().find(|job| matches!(reader.find_job(**job), Ok(None))) {
            return Err(Refusal::no_such_job(*job));
        }
        let mut progress = Progress { done: true, ..Progress::default() };
        for (job, tally) in tallies {
            count(&mut progress, &Tally::default(), &tally);
            if tally.failed + tally.cancelled > 0 && progress.unsuccessful.len() < UNSUCCESSFUL_NAMED {
                progress.unsuccessful.push(job.into());
            }
        }
        Ok(Finding::Done(progress))
    }
}

/// Replaces `old` by `new` in the totals.
fn count(progress: &mut Progress, old: &Tally, new: &Tally) {
    progress.total = progress.total + new.total() - old.total();
    progress.finished = progress.finished + new.finished() - old.finished();
    progress.failed = progress.failed + u64::from(new.failed) - u64::from(old.failed);
    progress.cancelled = progress.cancelled + u64::from(new.cancelled) - u64::from(old.cancelled);
    progress.held = progress.held + u64::from(new.held) - u64::from(old.held);
}

struct Waiter {
    site: Arc<Site>,
    commits: Receiver<Arc<[Job]>>,
    awaited: Arc<Awaited>,
    open: HashMap<JobId, Tally>,
    /// Of the jobs that were seen unfinished: history would start a progress bar near its end.
    progress: Progress,
}

impl Waiter {
    /// Commits only say when to look again. The store has the last word, and also shows the jobs
    /// that were submitted or retried meanwhile.
    async fn run(mut self, pipe: Pipe) -> Result<(), Refusal> {
        loop {
            let awaited = self.awaited.clone();
            match self.site.read_committed(move |_, reader| awaited.look(reader)).await? {
                Finding::Done(mut progress) => {
                    progress.unsuccessful.iter_mut().for_each(|id| *id = self.site.standing().id(*id));
                    send(&pipe, &progress).await;
                    return Ok(());
                }
                Finding::Unfinished(open) => {
                    self.open.values().for_each(|old| count(&mut self.progress, old, &Tally::default()));
                    open.values().for_each(|new| count(&mut self.progress, &Tally::default(), new));
                    self.open = open;
                }
            }
            self.follow(&pipe).await?;
        }
    }

    /// Returns when the open jobs have all ended, or when commits were missed.
    async fn follow(&mut self, pipe: &Pipe) -> Result<(), Refusal> {
        let (mut sent, mut send_at) = (None, Instant::now());
        while !self.open.is_empty() {
            tokio::select! {
                commit = self.commits.recv() => {
                    let Some(jobs) = commit.ok().filter(|jobs| !jobs.is_empty()) else { return Ok(()) };
                    for job in jobs.iter() {
                        self.update(job).await?;
                    }
                }
                () = sleep_until(send_at), if sent.as_ref() != Some(&self.progress) => {
                    send(pipe, sent.insert(self.progress.clone())).await;
                    send_at = Instant::now() + PROGRESS_EVERY;
                }
            }
        }
        Ok(())
    }

    async fn update(&mut self, job: &Job) -> Result<(), Refusal> {
        let Some(old) = self.open.remove(&job.id) else { return Ok(()) };
        let new = match self.awaited.partial_scope(job.id).cloned() {
            Some(scope) => self.site.read_committed(move |_, reader| Ok(reader.tally(&scope)?)).await?,
            None => job.tally,
        };
        count(&mut self.progress, &old, &new);
        if new.unfinished() > 0 {
            self.open.insert(job.id, new);
        }
        Ok(())
    }
}

async fn send(pipe: &Pipe, progress: &Progress) {
    let mut line = Vec::new();
    push_line(&mut line, progress);
    pipe.send(line).await;
}
