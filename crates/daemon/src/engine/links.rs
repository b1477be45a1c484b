//! The daemon's end of its connections to shepherds: one task for each, until it is proven gone.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use qyard_core::Fate;
use qyard_host::{Mark, cgroup, journal, output, scratch, shepherd, socket, wire};
use qyard_model::shepherd::{Order, Report};
use qyard_model::{ShepherdId, Stream, UserId};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use super::Input;
use crate::site::{Site, blocking};

const POLL_EVERY: (Duration, Duration) = (Duration::from_millis(2), Duration::from_secs(1));

#[derive(Default)]
pub(crate) struct News {
    pub(super) reports: Vec<Report>,
    /// Set in the last news of a shepherd.
    pub(super) fate: Option<Fate>,
    /// It ended in a way that the next one may too.
    pub(super) fault: Option<String>,
    /// A grant was kept back, as its owner could not be looked up.
    pub(super) unknown_user: Option<UserId>,
}

pub(super) struct Links {
    site: Arc<Site>,
    /// News from links that were dropped may still be in the engine's inbox.
    generation: u64,
    last_id: ShepherdId,
    links: HashMap<ShepherdId, (mpsc::UnboundedSender<Order>, AbortHandle)>,
}

impl Links {
    pub(super) fn new(site: Arc<Site>) -> Self {
        Self { site, generation: 0, last_id: ShepherdId(0), links: HashMap::new() }
    }

    pub(super) fn is_current(&self, generation: u64) -> bool {
        generation == self.generation
    }

    pub(super) fn last_id(&self) -> ShepherdId {
        self.last_id
    }

    pub(super) fn hire(&mut self, id: ShepherdId) -> io::Result<()> {
        self.last_id = self.last_id.max(id);
        let shepherd::Hired { command, connection, mark } = shepherd::hire(&self.site.home, id, self.site.open_files)?;
        let mut process = tokio::process::Command::from(command).spawn()?;
        self.attend(id, move |link, orders| async move {
            link.relay(connection, orders).await;
            let status = process.wait().await.ok().filter(|status| !status.success());
            let news = link.bury(Some(mark)).await;
            let was_running_job = matches!(news.reports.last(), Some(Report::Started { .. }));
            let log = link.site.home.daemon_log();
            let fault = status
                .filter(|_| !was_running_job)
                .map(|status| format!("a shepherd ended with {status}; see {}", log.display()));
            link.tell(News { fault, ..news });
        });
        Ok(())
    }

    /// Takes over a shepherd that an earlier daemon, or an earlier core, had.
    pub(super) fn adopt(&mut self, id: ShepherdId) {
        self.last_id = self.last_id.max(id);
        self.attend(id, move |link, orders| async move {
            let home = &link.site.home;
            let is_dead = || journal::is_shepherd_alive(home, id).map(|alive| !alive);
            // A live shepherd whose socket was deleted makes a new one.
            let connect = || match socket::connect(&home.shepherd_socket(id)) {
                Err(error) if socket::is_absent(&error) => Ok(is_dead()?.then_some(None)),
                connection => connection.map(|connection| Some(Some(connection))),
            };
            if let Some(connection) = until(|| std::future::ready(connect())).await {
                link.relay(connection, orders).await;
            }
            until(|| std::future::ready(is_dead().map(|dead| dead.then_some(())))).await;
            link.tell(link.bury(None).await);
        });
        self.send(id, Order::Recall);
    }

    fn attend<F>(&mut self, id: ShepherdId, task: impl FnOnce(Link, mpsc::UnboundedReceiver<Order>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (sender, orders) = mpsc::unbounded_channel();
        let link = Link { site: self.site.clone(), generation: self.generation, id };
        self.links.insert(id, (sender, tokio::spawn(task(link, orders)).abort_handle()));
    }

    pub(super) fn send(&self, id: ShepherdId, order: Order) {
        if let Some((orders, _)) = self.links.get(&id) {
            let _ = orders.send(order);
        }
    }

    pub(super) fn remove(&mut self, id: ShepherdId) {
        self.links.remove(&id);
    }

    pub(super) fn drop_all(&mut self) {
        self.generation += 1;
        self.links.drain().for_each(|(_, (_, task))| task.abort());
    }
}

struct Link {
    site: Arc<Site>,
    generation: u64,
    id: ShepherdId,
}

impl Link {
    fn tell(&self, news: News) {
        self.site.tell(Input::Shepherd { generation: self.generation, id: self.id, news });
    }

    /// Returns when the connection has ended. The shepherd then starts nothing more.
    async fn relay(&self, connection: std::os::unix::net::UnixStream, mut orders: mpsc::UnboundedReceiver<Order>) {
        let Ok(mut stream) = connection.set_nonblocking(true).and_then(|()| UnixStream::from_std(connection)) else {
            return;
        };
        let (mut reader, mut writer) = stream.split();
        let hear = async {
            let mut received = Vec::with_capacity(2048);
            while reader.read_buf(&mut received).await? > 0 {
                self.tell(News { reports: wire::decode(&mut received)?, ..News::default() });
            }
            io::Result::Ok(())
        };
        let speak = async {
            let mut batch = Vec::new();
            while orders.recv_many(&mut batch, usize::MAX).await > 0 {
                let mut bytes = Vec::new();
                for mut order in batch.drain(..) {
                    if self.add_account(&mut order).await {
                        wire::encode(&order, &mut bytes);
                    }
                }
                writer.write_all(&bytes).await?;
            }
            io::Result::Ok(())
        };
        if let Err(error) = tokio::select! { result = hear => result, result = speak => result } {
            tracing::debug!(shepherd = self.id.0, "connection lost: {error}");
        }
    }

    /// So a job has the groups that its owner has when it starts. Says whether the order can go.
    async fn add_account(&self, order: &mut Order) -> bool {
        let Order::Grant(grant) = order else { return true };
        if grant.terms.needs_account() {
            match self.site.directory.account(grant.terms.owner).await {
                Ok(account) => grant.terms.account = Some((*account).clone()),
                Err(_) => {
                    self.tell(News { unknown_user: Some(grant.terms.owner), ..News::default() });
                    return false;
                }
            }
        }
        true
    }

    /// The last news of a dead shepherd, once every process that it left behind is dead too.
    async fn bury(&self, mark: Option<Mark>) -> News {
        let (home, id) = (&self.site.home, self.id);
        let contents = until(|| std::future::ready(journal::read(home, id).map(Some))).await;
        if contents.unfinished().is_some() || !contents.is_whole {
            tracing::warn!(shepherd = id.0, job = contents.unfinished().map(|id| id.job.0), "a shepherd was lost");
            if let Some(mark) = mark.or(contents.mark) {
                until(|| blocking(move || mark.kill_bearers().map(|found| (!found).then_some(())))).await;
            }
        }
        remains(&self.site, id, contents)
    }
}

/// What a dead shepherd's journal tells. Its last attempt's output is put where it belongs,
/// and what else that left is removed.
pub(super) fn remains(site: &Site, id: ShepherdId, contents: journal::Contents) -> News {
    contents.mark.into_iter().for_each(|mark| cgroup::remove(&site.cgroups, mark));
    if let Some(attempt) = contents.unfinished() {
        // This fails if the shepherd had already done it.
        Stream::BOTH.into_iter().for_each(|stream| drop(output::publish(&site.home, id, attempt, stream)));
        if let Some(mark) = contents.mark {
            let root = site.setup().config.host.scratch.clone();
            tokio::task::spawn_blocking(move || scratch::remove_left(root.as_path(), mark, attempt));
        }
    }
    let fate = if contents.is_whole { Fate::Exited } else { Fate::Untraceable };
    News { reports: contents.reports, fate: Some(fate), ..News::default() }
}

/// Tries, ever more slowly, until there is an answer. Giving up could lose a result or repeat a job.
async fn until<T, F: Future<Output = io::Result<Option<T>>>>(mut attempt: impl FnMut() -> F) -> T {
    let mut pause = POLL_EVERY.0;
    loop {
        match attempt().await {
            Ok(Some(value)) => return value,
            Ok(None) => {}
            Err(error) => tracing::warn!("{error}"),
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(POLL_EVERY.1);
    }
}
