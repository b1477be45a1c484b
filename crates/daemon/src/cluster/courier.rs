//! Network queues: taking guests' output and files to their homes, a few at a time, until they are there.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use qyard_model::config::Network;
use qyard_model::{HostId, JobId, RefusalKind, Time, UserId};
use qyard_store::Parcel;
use tokio::sync::watch;
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio::time::{Instant, sleep_until};

use super::transfer::{Consignee, Item};
use crate::engine::Input;
use crate::site::{Site, locked};

const PAGE: u32 = 1000;
/// A home that answers, and yet cannot take a parcel, is asked so many times.
const TRIES_WHEN_REFUSED: u32 = 3;

/// With how often its home has refused it.
type Pending = (Parcel, u32);

/// One user's parcels for one home. A transfer can hang on its owner's files, so users share no run limit.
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

#[derive(Default)]
struct Courier {
    /// The number of the last parcel that it has read.
    last: i64,
    rounds: BTreeMap<(HostId, UserId), Round>,
    /// Each gives the kind of failure, if the parcel is to be tried again.
    trips: JoinSet<Option<RefusalKind>>,
    carried: HashMap<Id, (Pending, AbortHandle)>,
}

/// The terms of the network queue that leads to the home, and whether that is paused.
fn terms(site: &Site, home: HostId) -> (Network, bool) {
    let setup = site.setup();
    let queue = setup.config.network_queue(site.standing().name_of(home).unwrap_or_default());
    queue.map_or_else(Default::default, |(queue, network)| (network.clone(), queue.is_paused))
}

fn is_away(kind: RefusalKind) -> bool {
    matches!(kind, RefusalKind::Unreachable | RefusalKind::Interrupted | RefusalKind::Unavailable)
}

pub(super) async fn deliver_all(site: Arc<Site>, mut news: watch::Receiver<u64>) {
    let (mut setups, mut seen) = (site.setup.subscribe(), site.cluster.seen.subscribe());
    let (mut courier, mut reloads) = (Courier::default(), 0);
    loop {
        let rounds = &mut courier.rounds;
        let retry_at = rounds.values().filter_map(|round| round.retry_at).min();
        tokio::select! {
            _ = news.changed() => {
                // What was delivered may not have been committed.
                if std::mem::replace(&mut reloads, *news.borrow_and_update()) != reloads {
                    courier = Courier::default();
                }
                courier.read_new(&site).await;
                std::mem::take(&mut *locked(&site.cluster.cancelled)).into_iter().for_each(|job| courier.cancel(&site, job));
            }
            Some(back) = courier.trips.join_next_with_id() => {
                // One that was cancelled has been counted out already.
                back.into_iter().for_each(|(trip, failure)| courier.welcome_back(&site, trip, failure));
            }
            _ = setups.changed(), if !rounds.is_empty() => rounds.values_mut().for_each(Round::retry),
            Ok(home) = seen.recv(), if !rounds.is_empty() => {
                rounds.iter_mut().filter(|(to, round)| to.0 == home && round.is_cut_off).for_each(|(_, round)| round.retry());
            }
            () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => {
                rounds.values_mut().filter(|round| round.retry_at <= retry_at).for_each(Round::retry);
            }
        }
        courier.set_out(&site);
    }
}

impl Courier {
    fn round(&mut self, parcel: &Parcel) -> &mut Round {
        self.rounds.entry((parcel.home, parcel.owner)).or_default()
    }

    async fn read_new(&mut self, site: &Arc<Site>) {
        loop {
            let after = self.last;
            let page = site.read_committed(move |_, reader| Ok(reader.parcels(after, PAGE)?)).await.unwrap_or_default();
            for parcel in &page {
                self.last = parcel.number;
                self.round(parcel).waiting.push_back((*parcel, 0));
            }
            if page.len() < PAGE as usize {
                return;
            }
        }
    }

    fn set_out(&mut self, site: &Arc<Site>) {
        self.rounds.retain(|_, round| round.under_way > 0 || !round.waiting.is_empty() || !round.delayed.is_empty());
        for (&(home, _), round) in &mut self.rounds {
            let (network, is_paused) = terms(site, home);
            while !is_paused
                && !round.is_cut_off
                && round.under_way < network.transfers
                && let Some(pending) = round.waiting.pop_front()
            {
                round.under_way += 1;
                let trip = self.trips.spawn(try_once(site.clone(), pending, network.lifetime));
                self.carried.insert(trip.id(), (pending, trip));
            }
        }
    }

    fn welcome_back(&mut self, site: &Site, trip: Id, failure: Option<RefusalKind>) {
        let Some(((parcel, refusals), _)) = self.carried.remove(&trip) else { return };
        let round = self.round(&parcel);
        round.under_way -= 1;
        if let Some(kind) = failure {
            round.delayed.push((parcel, refusals + u32::from(!is_away(kind))));
            round.is_cut_off |= kind == RefusalKind::Unreachable;
            round.retry_at.get_or_insert(Instant::now() + terms(site, parcel.home).0.retry_every);
        }
    }

    fn cancel(&mut self, site: &Arc<Site>, job: JobId) {
        let mut parcels = Vec::new();
        for (_, ((parcel, _), trip)) in
            self.carried.extract_if(|_, ((parcel, _), _)| parcel.job == job).collect::<Vec<_>>()
        {
            trip.abort();
            self.round(&parcel).under_way -= 1;
            parcels.push(parcel);
        }
        for round in self.rounds.values_mut() {
            parcels.extend(
                round
                    .waiting
                    .iter()
                    .chain(&round.delayed)
                    .map(|(parcel, _)| *parcel)
                    .filter(|parcel| parcel.job == job),
            );
            round.waiting.retain(|(parcel, _)| parcel.job != job);
            round.delayed.retain(|(parcel, _)| parcel.job != job);
        }
        parcels
            .into_iter()
            .for_each(|parcel| drop(tokio::spawn(give_up(site.clone(), parcel, "it was cancelled".into()))));
    }
}

async fn addressee(site: &Arc<Site>, Parcel { job, position, .. }: Parcel) -> Result<Consignee, String> {
    site.read_committed(move |_, reader| Consignee::read(reader, job, Some(position)))
        .await
        .map_err(|refusal| refusal.message)
}

async fn try_once(site: Arc<Site>, (parcel, refusals): Pending, lifetime: Duration) -> Option<RefusalKind> {
    let done = |result| site.tell(Input::ParcelDone { job: parcel.job, position: parcel.position, result });
    let guest = addressee(&site, parcel).await.map_err(|why| done(Err(why))).ok()?;
    let refusal = guest.deliver(&site).await.map(|remark| done(Ok(remark))).err()?;
    let has_tries_left = is_away(refusal.kind) || refusals + 1 < TRIES_WHEN_REFUSED;
    match refusal.kind {
        // Its job has been pruned, and the output with it.
        RefusalKind::NotFound if !guest.copies_files() && site.standing().member(guest.home).is_some() => {
            done(Ok(None))
        }
        // Output that is only kept can be read from here meanwhile, and a home that is away could be told nothing.
        RefusalKind::Unreachable if !guest.copies_files() => return Some(refusal.kind),
        kind if has_tries_left && Time::now().since(parcel.since) < lifetime => return Some(kind),
        _ => give_up(site.clone(), parcel, refusal.message).await,
    }
    None
}

async fn give_up(site: Arc<Site>, parcel: Parcel, mut why: String) {
    if let Ok(guest) = addressee(&site, parcel).await {
        why = format!("{why}; {}", guest.whereabouts(&site));
        tracing::warn!("cannot deliver for job {}: {why}", guest.spec.known_as(parcel.job));
        if !guest.copies_files() {
            let _ = guest.transfer(&site, Item::Apology, None, why.clone().into()).await;
        }
    }
    site.tell(Input::ParcelDone { job: parcel.job, position: parcel.position, result: Err(why) });
}
