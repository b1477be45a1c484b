//! Network queues: taking guests' output and files to their homes, and fetching what they need first.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read};
use std::sync::Arc;

use axum::body::Body;
use qyard_core::StageInFailure;
use qyard_host::errand::Task;
use qyard_host::output;
use qyard_host::seal::Sealer;
use qyard_model::config::Network;
use qyard_model::shepherd::AttemptId;
use qyard_model::{Bytes, HostId, JobId, OutputPattern, Refusal, RefusalKind, Spec, Stream, Tasks, Time};
use qyard_store::{Parcel, Reader};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::io::SyncIoBridge;

use super::dial::{self, PIECE_BYTES};
use super::errands::{self, Owner};
use super::failed;
use crate::engine::Input;
use crate::site::{Site, blocking, locked};

const PAGE: u32 = 1000;
/// A home that answers, and yet cannot take a parcel, is asked so many times.
const TRIES_WHEN_REFUSED: u32 = 3;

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
    StagedIn,
    StagedOut,
    /// A stream that the daemon keeps.
    Kept,
    /// One for the file that `-o` or `-e` names.
    Named,
    /// In words: why a kept stream stays on the host.
    Apology,
}

pub(crate) fn staged_paths(spec: &Spec, id: JobId, position: u32, item: Item) -> Vec<Bytes> {
    let patterns: &[OutputPattern] =
        spec.travel.as_ref().map_or(&[], |it| if item == Item::StagedIn { &it.stage_in } else { &it.stage_out });
    patterns.iter().map(|pattern| spec.expand(pattern, id, position)).collect()
}

/// One task of a guest.
struct Consignee {
    id: AttemptId,
    home: HostId,
    owner: Owner,
    spec: Spec,
}

impl Consignee {
    /// Without a position, its first task.
    fn read(reader: &Reader, job: JobId, position: Option<u32>) -> Result<Self, Refusal> {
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

    async fn transfer(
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

    fn copies_files(&self) -> bool {
        self.spec.visit().is_some_and(|visit| visit.copies_files())
    }

    /// Gives a remark if something that was to be staged out is not there.
    async fn deliver(&self, site: &Arc<Site>) -> Result<Option<String>, Refusal> {
        let mut remark = None;
        let paths = self.paths(Item::StagedOut);
        // First, as it can be repeated without harm.
        if self.spec.visit().is_some_and(|visit| visit.is_staged) && !paths.is_empty() {
            let pack = Task::Pack { folder: self.spec.folder.clone(), paths, may_be_missing: true };
            let archive = errands::run(site, self.owner, pack, errands::nothing()).await?;
            let missing = errands::words(dial::source_of(
                self.transfer(site, Item::StagedOut, None, dial::body_of(archive)).await?,
            ))
            .await?;
            remark = (!missing.is_empty()).then(|| format!("the job made no {missing}"));
        }
        let file = |stream| self.spec.named_file(self.id.job, self.id.position, stream);
        for stream in Stream::BOTH {
            let is_merged = stream == Stream::Stderr && file(stream).is_some() && file(stream) == file(Stream::Stdout);
            if !is_merged && self.spec.file_here(self.id.job, self.id.position, stream).is_none() {
                self.deliver_stream(site, stream, if file(stream).is_some() { Item::Named } else { Item::Kept })
                    .await?;
            }
        }
        Ok(remark)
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

    fn whereabouts(&self, site: &Site) -> String {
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

/// The answer goes to the engine.
pub(crate) async fn stage_in(site: Arc<Site>, job: JobId) {
    let of_host = |refusal: Refusal| StageInFailure::OfHost(format!("its files cannot be copied there: {refusal}"));
    let work = async {
        let guest = site.read_committed(move |_, reader| Consignee::read(reader, job, None)).await.map_err(of_host)?;
        let archive =
            guest.transfer(&site, Item::StagedIn, None, Body::empty()).await.map_err(|refusal| match refusal.kind {
                RefusalKind::Conflict => StageInFailure::OfJob(refusal.message),
                _ => of_host(refusal),
            });
        let (folder, umask) = (guest.spec.folder.clone(), guest.spec.umask);
        let unpack = Task::Unpack { folder, paths: guest.paths(Item::StagedIn), is_new: true, umask };
        errands::run(&site, guest.owner, unpack, dial::source_of(archive?)).await.map(drop).map_err(of_host)
    };
    let result = work.await;
    site.tell(Input::StagedIn(job, result));
}

/// With how often its home has refused it.
type Pending = (Parcel, u32);

/// The parcels for one home.
#[derive(Default)]
struct Round {
    waiting: VecDeque<Pending>,
    delayed: Vec<Pending>,
    retry_at: Option<Instant>,
    /// The home itself cannot be reached, so the rest need not be tried before the delayed ones.
    is_cut_off: bool,
    under_way: u32,
}

impl Round {
    fn retry(&mut self) {
        self.delayed.drain(..).rev().for_each(|parcel| self.waiting.push_front(parcel));
        (self.retry_at, self.is_cut_off) = (None, false);
    }
}

/// The terms of the network queue that leads to the home, and whether that is paused.
fn terms(site: &Site, home: HostId) -> (Network, bool) {
    let setup = site.setup();
    let queue = setup.config.network_queue(site.standing().name_of(home).unwrap_or_default());
    queue.map_or_else(Default::default, |(queue, network)| (network.clone(), queue.is_paused))
}

pub(super) async fn deliver_all(site: Arc<Site>, mut news: watch::Receiver<u64>) {
    let (mut setups, mut seen) = (site.setup.subscribe(), site.cluster.seen.subscribe());
    let (mut rounds, mut trips) = (BTreeMap::<HostId, Round>::new(), JoinSet::<(Pending, Option<RefusalKind>)>::new());
    let (mut last, mut reloads) = (0, 0);
    loop {
        let retry_at = rounds.values().filter_map(|round| round.retry_at).min();
        tokio::select! {
            _ = news.changed() => {
                // What was delivered may not have been committed.
                if std::mem::replace(&mut reloads, *news.borrow_and_update()) != reloads {
                    (last, rounds, trips) = Default::default();
                }
                while let Ok(page @ [.., end]) = site.read_committed(move |_, reader| Ok(reader.parcels(last, PAGE)?)).await.as_deref() {
                    page.iter().for_each(|parcel| rounds.entry(parcel.home).or_default().waiting.push_back((*parcel, 0)));
                    last = end.number;
                    if page.len() < PAGE as usize {
                        break;
                    }
                }
                if !locked(&site.cluster.last_tries).is_empty() {
                    rounds.values_mut().for_each(Round::retry);
                }
            }
            Some(Ok(((parcel, refusals), failure))) = trips.join_next() => {
                let round = rounds.entry(parcel.home).or_default();
                round.under_way -= 1;
                if let Some(kind) = failure {
                    round.delayed.push((parcel, refusals));
                    round.is_cut_off |= kind == RefusalKind::Unreachable;
                    round.retry_at.get_or_insert(Instant::now() + terms(&site, parcel.home).0.retry_every);
                }
            }
            _ = setups.changed(), if !rounds.is_empty() => rounds.values_mut().for_each(Round::retry),
            Ok(home) = seen.recv(), if !rounds.is_empty() => rounds.get_mut(&home).filter(|round| round.is_cut_off).into_iter().for_each(Round::retry),
            () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => {
                rounds.values_mut().filter(|round| round.retry_at <= retry_at).for_each(Round::retry);
            }
        }
        rounds.retain(|_, round| round.under_way > 0 || !round.waiting.is_empty() || !round.delayed.is_empty());
        for (&home, round) in &mut rounds {
            let (network, is_paused) = terms(&site, home);
            while !is_paused
                && !round.is_cut_off
                && round.under_way < network.transfers
                && let Some(parcel) = round.waiting.pop_front()
            {
                round.under_way += 1;
                trips.spawn(try_once(site.clone(), parcel, network.lifetime));
            }
        }
    }
}

/// Gives the kind of failure if the parcel is to be tried again.
async fn try_once(
    site: Arc<Site>,
    (parcel, mut refusals): Pending,
    lifetime: std::time::Duration,
) -> (Pending, Option<RefusalKind>) {
    let Parcel { job, position, since, .. } = parcel;
    let is_last_try = locked(&site.cluster.last_tries).remove(&job);
    let done = |result| {
        site.tell(Input::ParcelDone { job, position, result });
        ((parcel, 0), None)
    };
    let guest = match site.read_committed(move |_, reader| Consignee::read(reader, job, Some(position))).await {
        Ok(guest) => guest,
        Err(refusal) => return done(Err(refusal.message)),
    };
    let refusal = match guest.deliver(&site).await {
        Ok(remark) => return done(Ok(remark)),
        Err(refusal) => refusal,
    };
    let is_away =
        matches!(refusal.kind, RefusalKind::Unreachable | RefusalKind::Interrupted | RefusalKind::Unavailable);
    refusals += u32::from(!is_away);
    match refusal.kind {
        // Its job has been pruned, and the output with it.
        RefusalKind::NotFound if !guest.copies_files() && site.standing().member(guest.home).is_some() => {
            return done(Ok(None));
        }
        // Output that is only kept can be read from here meanwhile, and a home that is away could be told nothing.
        RefusalKind::Unreachable if !guest.copies_files() => return ((parcel, refusals), Some(refusal.kind)),
        kind if !is_last_try && refusals < TRIES_WHEN_REFUSED && Time::now().since(since) < lifetime => {
            return ((parcel, refusals), Some(kind));
        }
        _ => {}
    }
    let why = format!("{refusal}; {}", guest.whereabouts(&site));
    tracing::warn!("cannot deliver for job {}: {why}", guest.spec.known_as(job));
    if !guest.copies_files() {
        let _ = guest.transfer(&site, Item::Apology, None, why.clone().into()).await;
    }
    done(Err(why))
}

/// For a guest that is being pruned.
pub(crate) fn remove_work_folder(site: Arc<Site>, owner: Owner, folder: Bytes) {
    tokio::spawn(async move { errands::run(&site, owner, Task::Remove(folder), errands::nothing()).await.map(drop) });
}
