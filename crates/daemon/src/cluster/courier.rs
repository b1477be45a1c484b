//! Network queues: taking guests' output and files to their homes, a few at a time, until they are there.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use qyard_model::config::Network;
use qyard_model::{HostId, RefusalKind, Time};
use qyard_store::Parcel;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::transfer::{Consignee, Item};
use crate::engine::Input;
use crate::site::{Site, locked};

const PAGE: u32 = 1000;
/// A home that answers, and yet cannot take a parcel, is asked so many times.
const TRIES_WHEN_REFUSED: u32 = 3;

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
