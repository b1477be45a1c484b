//! This host among others: who belongs, how hosts prove it, and what passes between them.

pub(crate) mod channel;
pub(crate) mod courier;
pub(crate) mod dial;
pub(crate) mod errands;
pub(crate) mod head;
pub(crate) mod listener;
pub(crate) mod mapping;
pub(crate) mod member;
mod reception;
mod standing;
mod token;
pub(crate) mod transfer;
mod trust;

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, Weak};

use qyard_model::shepherd::AttemptId;
use qyard_model::{HostId, JobId, Refusal};
use tokio::sync::{broadcast, watch};

use crate::engine::Input;
use crate::site::{Site, locked};
pub(crate) use standing::{Record, Standing};

pub(crate) struct Cluster {
    /// The latest that is committed.
    pub(crate) standing: watch::Sender<Arc<Standing>>,
    /// Held from reading the standing until its successor is committed.
    changing: tokio::sync::Mutex<()>,
    /// The API, for other hosts' connections.
    pub(crate) router: std::sync::OnceLock<axum::Router>,
    listening: Mutex<Option<listener::Listening>>,
    connections: dial::Pool,
    /// A host has shown that it is there, so whoever waits to try it again need not.
    seen: broadcast::Sender<HostId>,
    /// Why the head does not answer, and whether it is connected here.
    head_trouble: Mutex<Option<String>>,
    head_connections: watch::Sender<u32>,
    /// How often the core has been rebuilt. Also told of each commit that has left parcels.
    pub(crate) parcels: watch::Sender<u64>,
    /// Guests whose parcels are to be given up.
    pub(crate) cancelled: Mutex<HashSet<JobId>>,
    looks: reception::Looks,
    turns: Mutex<BTreeMap<AttemptId, Weak<tokio::sync::Mutex<()>>>>,
}

impl Cluster {
    pub(crate) fn new(standing: Standing) -> Self {
        Self {
            standing: watch::Sender::new(Arc::new(standing)),
            changing: Default::default(),
            router: Default::default(),
            listening: Mutex::default(),
            connections: Default::default(),
            seen: broadcast::Sender::new(16),
            head_trouble: Mutex::default(),
            head_connections: watch::Sender::new(0),
            parcels: watch::Sender::new(0),
            cancelled: Mutex::default(),
            looks: Default::default(),
            turns: Mutex::default(),
        }
    }

    /// For what is done for an attempt only once.
    pub(crate) async fn turn_at(&self, id: AttemptId) -> tokio::sync::OwnedMutexGuard<()> {
        let lock = {
            let mut locks = locked(&self.turns);
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(&id).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(id, Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    /// Returns when the host has shown itself, or may have.
    async fn sign_of(&self, host: HostId) {
        let mut seen = self.seen.subscribe();
        while seen.recv().await.is_ok_and(|seen| seen != host) {}
    }
}

pub(crate) fn start(site: &Arc<Site>) {
    tokio::spawn(courier::deliver_all(site.clone(), site.cluster.parcels.subscribe()));
    tokio::spawn(listener::keep_listening(site.clone()));
    tokio::spawn(member::keep_in_touch(site.clone()));
}

/// Changes the record, and returns once that is committed and in force.
async fn amend<T: Send + 'static>(
    site: &Arc<Site>,
    change: impl FnOnce(&mut Record) -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let site = site.clone();
    // A task of its own, which goes on to the commit even if the caller hangs up.
    let work = tokio::spawn(async move {
        let _turn = site.cluster.changing.lock().await;
        let old = site.standing();
        let mut record = old.record.clone();
        let value = change(&mut record)?;
        if record != old.record {
            let standing = Arc::new(old.with(record)?);
            site.ask(|reply| Input::Stand(standing, reply)).await?;
        }
        Ok(value)
    });
    work.await.expect("it neither panics nor is cancelled")
}

fn failed(error: impl std::fmt::Display) -> Refusal {
    Refusal::unavailable(error.to_string())
}
