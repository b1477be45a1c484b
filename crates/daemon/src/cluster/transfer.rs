//! What passes between a guest and its home beside custody: files in and out, output, and a command's input.

use std::io::{self, Read};
use std::sync::Arc;

use axum::body::Body;
use qyard_core::StageInFailure;
use qyard_host::errand::Task;
use qyard_host::output;
use qyard_host::seal::Sealer;
use qyard_model::shepherd::AttemptId;
use qyard_model::{
    Bytes, HostId, Input as JobInput, JobId, OutputPattern, Refusal, RefusalKind, Spec, Stream, TaskOf, Tasks,
};
use qyard_store::Reader;
use serde::{Deserialize, Serialize};

use tokio_util::io::SyncIoBridge;

use super::dial::{self, PIECE_BYTES};
use super::errands::{self, Owner};
use super::failed;
use crate::engine::Input;
use crate::site::{Site, blocking};

/// What a host asks of a home, or gives it, for one attempt that it has in custody.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Transfer {
    /// Its number at home.
    pub(crate) job: JobId,
    pub(crate) position: u32,
    pub(crate) attempt: u32,
    pub(crate) item: Item,
    pub(crate) stream: Option<Stream>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Item {
    /// Of the files that an array's tasks share, unless that has been done.
    Emptying,
    StagedIn,
    StagedOut,
    /// A stream that the daemon keeps.
    Kept,
    /// One for the file that `-o` or `-e` names.
    Named,
    /// Both ways at once, between the job and its `qyard run`.
    Relay,
    /// In words: why a kept stream stays on the host.
    Apology,
}

pub(crate) fn staged_paths(spec: &Spec, id: JobId, position: u32, item: Item) -> Vec<Bytes> {
    let patterns: &[OutputPattern] =
        spec.travel.as_ref().map_or(&[], |it| if item == Item::StagedIn { &it.stage_in } else { &it.stage_out });
    patterns.iter().map(|pattern| spec.expand(pattern, TaskOf { job: id, position, host: None })).collect()
}

/// One task of a guest.
pub(super) struct Consignee {
    id: AttemptId,
    pub(super) home: HostId,
    owner: Owner,
    pub(super) spec: Spec,
}

impl Consignee {
    /// Without a position, its first task.
    pub(super) fn read(reader: &Reader, job: JobId, position: Option<u32>) -> Result<Self, Refusal> {
        let gone = || Refusal::not_found("it is no longer here");
        let (guest, stored) = reader.guest(job)?.zip(reader.find_job(job)?).ok_or_else(gone)?;
        let tasks = position.map_or(Tasks::ALL, Tasks::one);
        let ended =
            reader.standing_endings(job, tasks, 1, |_| true)?.pop().map(|ending| (ending.tasks, ending.attempt));
        let open = reader.spans(job, tasks, 1, |_| true)?.pop().map(|span| (span.tasks, span.attempt));
        let (tasks, attempt) = ended.or(open).ok_or_else(gone)?;
        let id = AttemptId { job, position: tasks.first, attempt };
        Ok(Self { id, home: guest.home, owner: (stored.owner, stored.group), spec: reader.spec(job)? })
    }

    fn at_home(&self) -> AttemptId {
        AttemptId { job: self.spec.visit().map_or(self.id.job, |visit| visit.job), ..self.id }
    }

    pub(super) async fn transfer(
        &self,
        site: &Arc<Site>,
        item: Item,
        stream: Option<Stream>,
        body: Body,
    ) -> Result<Body, Refusal> {
        let AttemptId { job, position, attempt } = self.at_home();
        dial::stream(site, self.home, "/peer/transfer", &Transfer { job, position, attempt, item, stream }, body).await
    }

    fn paths(&self, item: Item) -> Vec<Bytes> {
        staged_paths(&self.spec, self.id.job, self.id.position, item)
    }

    pub(super) fn copies_files(&self) -> bool {
        self.spec.visit().is_some_and(|visit| visit.copies_files())
    }

    /// Gives a remark if something that was to be staged out is not there.
    pub(super) async fn deliver(&self, site: &Arc<Site>) -> Result<Option<String>, Refusal> {
        // One part that cannot be written must not hold back the others.
        let mut result = self.deliver_files(site).await;
        let task = TaskOf { job: self.id.job, position: self.id.position, host: None };
        let file = |stream| self.spec.named_file(task, stream);
        for stream in Stream::BOTH {
            let is_merged = stream == Stream::Stderr && file(stream).is_some() && file(stream) == file(Stream::Stdout);
            let may_go_on = result.as_ref().err().is_none_or(|refusal| refusal.kind == RefusalKind::Conflict);
            if may_go_on && !is_merged && self.spec.file_here(task, stream).is_none() {
                let sent = self
                    .deliver_stream(site, stream, if file(stream).is_some() { Item::Named } else { Item::Kept })
                    .await;
                result = result.and_then(|remark| sent.map(|()| remark));
            }
        }
        result
    }

    async fn deliver_files(&self, site: &Arc<Site>) -> Result<Option<String>, Refusal> {
        let paths = self.paths(Item::StagedOut);
        if paths.is_empty() || !self.spec.visit().is_some_and(|visit| visit.is_staged) {
            return Ok(None);
        }
        let pack = Task::Pack { folder: self.spec.folder.clone(), paths, may_be_missing: true };
        let archive = errands::run(site, self.owner, pack, errands::nothing()).await?;
        let remark = self.transfer(site, Item::StagedOut, None, dial::body_of(archive)).await?;
        Ok(Some(errands::words(dial::source_of(remark)).await?).filter(|words| !words.is_empty()))
    }

    async fn deliver_stream(&self, site: &Arc<Site>, stream: Stream, item: Item) -> Result<(), Refusal> {
        if item == Item::Kept && self.home == HostId::HERE {
            return output::adopt(&site.home, self.id, self.at_home(), stream).map_err(failed);
        }
        let file = output::open(&output::path(&site.home, self.id, stream)).map_err(failed)?;
        if file.is_none() && item == Item::Kept {
            return Ok(());
        }
        let size = file.as_ref().map_or(Ok(0), |file| file.metadata().map(|found| found.len())).map_err(failed)?;
        let seal = move |out: &mut dyn io::Write| {
            let mut sealer = Sealer::new(out);
            file.into_iter().try_for_each(|file| {
                io::copy(&mut io::BufReader::with_capacity(PIECE_BYTES, file.take(size)), &mut sealer).map(drop)
            })?;
            sealer.finish()
        };
        let body = if size <= PIECE_BYTES as u64 {
            let mut whole = Vec::new();
            seal(&mut whole).map_err(failed)?;
            whole.into()
        } else {
            let (near, far) = tokio::io::duplex(PIECE_BYTES);
            tokio::spawn(blocking(move || seal(&mut SyncIoBridge::new(near))));
            dial::body_of(far)
        };
        errands::words(dial::source_of(self.transfer(site, item, Some(stream), body).await?)).await.map(drop)
    }

    pub(super) fn whereabouts(&self, site: &Site) -> String {
        let (id, here) = (self.spec.known_as(self.id.job), site.standing().describe(HostId::HERE));
        let index = self.spec.array.as_ref().map(|indices| indices.index(self.id.position));
        let id = qyard_model::Target { indices: index.map(|index| (index, index)), ..id };
        let files = self
            .spec
            .visit()
            .filter(|visit| visit.is_staged)
            .map(|_| format!(", and its files are in {}", self.spec.folder));
        format!("its output is kept on {here}, where `qyard logs {id}` reads it{}", files.unwrap_or_default())
    }
}

/// Readies all that the guest needs from its home. The answer goes to the engine.
pub(crate) async fn stage_in(site: Arc<Site>, job: JobId) {
    let work = async {
        let guest = site.read_committed(move |_, reader| Consignee::read(reader, job, None)).await.map_err(of_host)?;
        let Some(visit) = guest.spec.visit() else { return Ok(()) };
        if visit.empties_first {
            guest.transfer(&site, Item::Emptying, None, Body::empty()).await.map(drop).map_err(of_host)?;
        }
        if visit.is_staged {
            let archive = guest.transfer(&site, Item::StagedIn, None, Body::empty()).await.map_err(of_source)?;
            let (folder, umask) = (guest.spec.folder.clone(), guest.spec.umask);
            let unpack = Task::Unpack { folder, paths: guest.paths(Item::StagedIn), is_new: true, umask };
            let unpacked = errands::run(&site, guest.owner, unpack, dial::source_of(archive)).await.map_err(of_host)?;
            if !errands::words(unpacked).await.map_err(of_host)?.is_empty() {
                return Err(of_host(failed("some did not arrive")));
            }
        }
        match guest.spec.input.clone().filter(|_| visit.is_relayed) {
            Some(input) => relay(&site, &guest, input).await,
            None => Ok(()),
        }
    };
    let result = work.await;
    site.tell(Input::StagedIn(job, result));
}

fn of_host(refusal: Refusal) -> StageInFailure {
    StageInFailure::OfHost(format!("its files cannot be copied there: {refusal}"))
}

/// What the submitting host's errand complains of would stop the job anywhere.
fn of_source(refusal: Refusal) -> StageInFailure {
    if refusal.kind == RefusalKind::Conflict { StageInFailure::OfJob(refusal.message) } else { of_host(refusal) }
}

/// Returns once both ends are ready. It then runs until the guest has ended, or the link is lost.
async fn relay(site: &Arc<Site>, guest: &Consignee, input: JobInput) -> Result<(), StageInFailure> {
    let ((mut to_job, from_command), own, job) = (tokio::io::duplex(PIECE_BYTES), site.clone(), guest.id.job);
    let far = errands::run_until(site, guest.owner, Task::RelayFar(input), Box::new(from_command), async move {
        own.end_of(job).await
    });
    let from_job = dial::body_of(far.await.map_err(of_host)?);
    let mut command = dial::source_of(guest.transfer(site, Item::Relay, None, from_job).await.map_err(of_source)?);
    tokio::spawn(async move {
        let _ = tokio::io::copy(&mut command, &mut to_job).await;
        drop(to_job);
        // The job's last words may still be on their way, on this very connection.
        tokio::io::copy(&mut command, &mut tokio::io::sink()).await
    });
    Ok(())
}

/// For a guest that is being pruned.
pub(crate) fn remove_work_folder(site: Arc<Site>, owner: Owner, folder: Bytes) {
    tokio::spawn(async move { errands::run(&site, owner, Task::Remove(folder), errands::nothing()).await.map(drop) });
}
