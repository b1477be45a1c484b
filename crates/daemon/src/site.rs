//! What every part of one daemon shares.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use qyard_host::{Home, machine};
use qyard_model::api::Selection;
use qyard_model::ledger::Job;
use qyard_model::{Bytes, Capacity, Cgroups, DEFAULT_QUEUE, QueueId, Refusal, Time, UserId};
use qyard_store::{Filter, Reader, Store};
use serde::{Deserialize, Serialize};
use tokio::sync::{broadcast, mpsc, oneshot};

use crate::engine::{Input, Reply};

const DEFAULT_KEEP: Duration = Duration::from_secs(30 * 24 * 3600);
/// Unlike `/tmp`, it is on disk on most systems.
const DEFAULT_SCRATCH: &str = "/var/tmp";
const SPARE_READERS: usize = 2;

/// What is absent is found out from the machine, or has its default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServeOptions {
    pub name: Option<String>,
    pub cpus: Option<u32>,
    pub memory_bytes: Option<u64>,
    /// By index, each with a model if it is given one.
    pub gpus: Option<Vec<(u32, Option<String>)>>,
    pub resources: BTreeMap<String, u32>,
    pub classes: BTreeSet<String>,
    pub scratch: Option<Bytes>,
    pub keep: Option<Duration>,
}

impl ServeOptions {
    const KEY: &str = "serve_options";

    pub(crate) fn recall(store: &Reader) -> Self {
        store.meta(Self::KEY).ok().flatten().and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
    }

    pub(crate) fn remember(self, store: &mut Store) -> Self {
        let mut save = || store.set_meta(Self::KEY, &serde_json::to_string(&self)?).and_then(|()| store.commit());
        if let Err(error) = save() {
            tracing::warn!("the options cannot be saved for a daemon that starts by itself: {error}");
        }
        self
    }
}

pub(crate) struct Site {
    pub(crate) home: Home,
    pub(crate) host: String,
    pub(crate) capacity: Capacity,
    pub(crate) has_nvml: bool,
    pub(crate) cgroups: Cgroups,
    pub(crate) scratch_root: Bytes,
    pub(crate) keep: Duration,
    pub(crate) open_files: Option<u64>,
    pub(crate) owner: UserId,
    pub(crate) started_at: Time,
    /// The jobs that each commit changed. None at all means that any may have.
    pub(crate) commits: broadcast::Sender<Arc<[Job]>>,
    owner_name: OnceLock<String>,
    engine: mpsc::UnboundedSender<Input>,
    readers: Mutex<Vec<Reader>>,
}

impl Site {
    pub(crate) fn new(
        home: Home,
        options: ServeOptions,
        (capacity, has_nvml): (Capacity, bool),
        cgroups: Cgroups,
        open_files: Option<u64>,
    ) -> (Self, mpsc::UnboundedReceiver<Input>) {
        let (engine, inbox) = mpsc::unbounded_channel();
        let site = Self {
            home,
            host: options.name.unwrap_or_else(machine::host_name),
            capacity,
            has_nvml,
            cgroups,
            scratch_root: options.scratch.unwrap_or(DEFAULT_SCRATCH.into()),
            keep: options.keep.unwrap_or(DEFAULT_KEEP),
            open_files,
            owner: machine::user(),
            started_at: Time::now(),
            commits: broadcast::Sender::new(64),
            owner_name: OnceLock::new(),
            engine,
            readers: Mutex::default(),
        };
        (site, inbox)
    }

    pub(crate) fn tell(&self, input: Input) {
        let _ = self.engine.send(input);
    }

    pub(crate) async fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Input) -> Result<T, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.tell(request(reply));
        match answer.await {
            Ok(answer) => answer,
            // The daemon is on its way out. The connection closes, and the client asks the next one.
            Err(_) => std::future::pending().await,
        }
    }

    /// Reads the store once all that the daemon knows is committed.
    pub(crate) async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce(&Self, &Reader) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        self.ask(Input::Sync).await?;
        self.read_committed(read).await
    }

    pub(crate) async fn read_committed<T: Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce(&Self, &Reader) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let site = self.clone();
        blocking(move || {
            let spare = site.spare_readers().pop();
            let reader = spare.map_or_else(|| Reader::open(&site.home.database()), Ok)?;
            let value = reader.consistently(|reader| read(&site, reader));
            if reader.has_met_corruption() {
                site.tell(Input::CheckStore);
                return value;
            }
            let mut spares = site.spare_readers();
            if spares.len() < SPARE_READERS && reader.is_current(&site.home.database()) {
                spares.push(reader);
            }
            value
        })
        .await
    }

    pub(crate) fn spare_readers(&self) -> std::sync::MutexGuard<'_, Vec<Reader>> {
        self.readers.lock().expect("nothing panics while holding the readers")
    }

    /// May ask a directory server, so it is not for the event loop.
    pub(crate) fn user_name(&self, user: UserId) -> std::borrow::Cow<'_, str> {
        if user == self.owner && self.owner_name.get().is_none() {
            machine::user_name(user).into_iter().for_each(|name| drop(self.owner_name.set(name)));
        }
        self.owner_name.get().filter(|_| user == self.owner).map_or_else(|| user.0.to_string().into(), Into::into)
    }

    pub(crate) fn queue_name(&self, _queue: QueueId) -> &str {
        DEFAULT_QUEUE
    }

    pub(crate) fn queue(&self, name: Option<&str>) -> Result<QueueId, Refusal> {
        match name {
            None | Some(DEFAULT_QUEUE) => Ok(QueueId(1)),
            Some(name) => {
                Err(Refusal::not_found(format!("there is no queue {name:?}; the only one is {DEFAULT_QUEUE}")))
            }
        }
    }

    /// The filters of a selection. It may look a user up, so it is not for the event loop.
    pub(crate) fn filter(&self, caller: UserId, selection: &Selection) -> Result<Filter, Refusal> {
        if let Some(user) = selection.user.as_deref().filter(|user| *user != self.user_name(caller)) {
            let owner = self.user_name(self.owner);
            return Err(Refusal::not_found(format!("this daemon runs only the jobs of {owner}, and none of {user:?}")));
        }
        Ok(Filter {
            owner: Some(caller),
            queue: selection.queue.as_deref().map(|name| self.queue(Some(name))).transpose()?,
            name: selection.name.clone(),
            states: selection.states.clone(),
            ..Filter::default()
        })
    }
}

/// Runs slow work off the event loop.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("blocking work neither panics nor is cancelled")
}
