//! What every part of one daemon shares.

use std::sync::{Arc, Mutex};

use qyard_host::{Home, machine};
use qyard_model::ledger::Job;
use qyard_model::{Cgroups, JobId, Refusal, Time, UserId};
use qyard_store::Reader;
use tokio::sync::{Semaphore, broadcast, mpsc, oneshot, watch};

use crate::cluster::{Cluster, Standing};
use crate::directory::Directory;
use crate::engine::{Input, Reply};
use crate::setup::Setup;

const SPARE_READERS: usize = 2;
/// Far fewer than the pool has threads, so that the engine always finds one.
const READS_AT_ONCE: usize = 64;

pub(crate) struct Site {
    pub(crate) home: Home,
    pub(crate) cluster: Cluster,
    pub(crate) cgroups: Cgroups,
    pub(crate) open_files: Option<u64>,
    pub(crate) owner: UserId,
    pub(crate) is_shared: bool,
    pub(crate) started_at: Time,
    pub(crate) directory: Directory,
    /// The latest that is committed.
    pub(crate) setup: watch::Sender<Arc<Setup>>,
    /// Held from reading the configuration until its successor is committed.
    pub(crate) reconfiguring: tokio::sync::Mutex<()>,
    /// The jobs that each commit changed. None at all means that any may have.
    pub(crate) commits: broadcast::Sender<Arc<[Job]>>,
    /// Told of each commit that has left notices to deliver.
    pub(crate) notices: watch::Sender<()>,
    engine: mpsc::UnboundedSender<Input>,
    readers: Mutex<Vec<Reader>>,
    reads: Arc<Semaphore>,
}

impl Site {
    pub(crate) fn new(
        home: Home,
        setup: Setup,
        standing: Standing,
        cgroups: Cgroups,
        open_files: Option<u64>,
    ) -> (Self, mpsc::UnboundedReceiver<Input>) {
        let (engine, inbox) = mpsc::unbounded_channel();
        let site = Self {
            home,
            cluster: Cluster::new(standing),
            cgroups,
            open_files,
            owner: machine::user(),
            is_shared: setup.record.is_shared,
            started_at: Time::now(),
            directory: Directory::new(),
            setup: watch::Sender::new(Arc::new(setup)),
            reconfiguring: Default::default(),
            commits: broadcast::Sender::new(64),
            notices: watch::Sender::new(()),
            engine,
            readers: Mutex::default(),
            reads: Arc::new(Semaphore::new(READS_AT_ONCE)),
        };
        (site, inbox)
    }

    pub(crate) fn setup(&self) -> Arc<Setup> {
        self.setup.borrow().clone()
    }

    pub(crate) fn standing(&self) -> Arc<Standing> {
        self.cluster.standing.borrow().clone()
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
        let (site, turn) = (self.clone(), self.reads.clone().acquire_owned().await);
        blocking(move || {
            let _turn = turn;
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

    /// Returns when the job has ended, or is gone.
    pub(crate) async fn end_of(self: &Arc<Self>, job: JobId) {
        let mut commits = self.commits.subscribe();
        let is_going =
            move |_: &Self, reader: &Reader| Ok(reader.find_job(job)?.is_some_and(|job| !job.state.is_final()));
        while self.read_committed(is_going).await.unwrap_or(false) {
            change_of(job, &mut commits).await;
        }
    }

    pub(crate) fn spare_readers(&self) -> std::sync::MutexGuard<'_, Vec<Reader>> {
        locked(&self.readers)
    }
}

/// Also returns if commits were missed.
pub(crate) async fn change_of(job: JobId, commits: &mut broadcast::Receiver<Arc<[Job]>>) {
    while commits.recv().await.is_ok_and(|jobs| !jobs.is_empty() && jobs.iter().all(|changed| changed.id != job)) {}
}

pub(crate) fn locked<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics while holding a lock")
}

/// Runs slow work off the event loop.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("blocking work neither panics nor is cancelled")
}
