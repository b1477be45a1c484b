//! The connection on which a home and a host talk about custody: lines of JSON, both ways. The home
//! dials. Nothing is ever sent again on it, as a new connection asks about all that is open.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use qyard_core::Visitor;
use qyard_model::custody::{Offer, ToHome, ToHost, WINDOW};
use qyard_model::ledger::Job;
use qyard_model::shepherd::Launch;
use qyard_model::{HostId, JobId, ShepherdId, Tasks, Time, limits};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, ReadHalf, WriteHalf};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::dial::{self, Io, PIECE_BYTES};
use super::reception::{self, Cargo};
use super::trust::Protocol;
use crate::engine::Input;
use crate::site::Site;

const BEAT_EVERY: Duration = Duration::from_secs(2);
const SILENT_AFTER: Duration = Duration::from_secs(10);
const REDIAL_EVERY: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(5));
/// A host sends no jobs, so its messages are small.
const REPORT_BYTES: usize = 4 << 20;
const BATCH: usize = 1024;

/// What the engine gives a channel to send to a host.
pub(crate) enum Outgoing {
    Offer(Box<(Offer, Job, Launch)>),
    Message(ToHost),
}

/// What a channel has heard from a home.
pub(crate) enum Incoming {
    Offer(Box<(Offer, Result<Visitor, String>)>),
    Message(ToHost),
}

pub(crate) enum Event {
    HostConnected(UnboundedSender<Outgoing>),
    /// With when each was sent, by the host's clock.
    FromHost(Vec<(Time, ToHome)>),
    HostLost,
    HomeConnected(UnboundedSender<ToHome>),
    FromHome(Vec<Incoming>),
    HomeLost,
}

#[derive(Serialize, Deserialize)]
enum Down<C> {
    Beat,
    Offer(Offer, C),
    Message(ToHost),
}

#[derive(Serialize, Deserialize)]
enum Up {
    /// Before each batch, and alone as a heartbeat.
    Clock(Time),
    Message(ToHome),
}

struct Channel {
    site: Arc<Site>,
    peer: HostId,
    /// Tells its events from those of an earlier connection.
    serial: u64,
}

struct Lines {
    reader: BufReader<ReadHalf<Box<dyn Io>>>,
    line: Vec<u8>,
    most_bytes: usize,
    /// `None` within this process, where nothing falls silent.
    patience: Option<Duration>,
}

fn malformed(what: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("refused a message: {what}"))
}

async fn within<T>(patience: Option<Duration>, work: impl Future<Output = T>) -> Option<T> {
    match patience {
        Some(patience) => tokio::time::timeout(patience, work).await.ok(),
        None => Some(work.await),
    }
}

impl Lines {
    /// One message, and those that have arrived with it.
    async fn batch<T: DeserializeOwned>(&mut self) -> io::Result<Vec<T>> {
        let mut batch = Vec::new();
        while batch.is_empty() || (!self.reader.buffer().is_empty() && batch.len() < BATCH) {
            let arrived = within(self.patience, self.reader.fill_buf())
                .await
                .ok_or_else(|| io::Error::other("it has fallen silent"))??;
            let piece = arrived.split_inclusive(|byte| *byte == b'\n').next().ok_or(io::ErrorKind::UnexpectedEof)?;
            limits::check_size("it", self.line.len() + piece.len(), self.most_bytes).map_err(malformed)?;
            self.line.extend(piece);
            let count = piece.len();
            self.reader.consume(count);
            if self.line.ends_with(b"\n") {
                batch.push(serde_json::from_slice(&self.line).map_err(malformed)?);
                self.line.clear();
                self.line.shrink_to(PIECE_BYTES);
            }
        }
        Ok(batch)
    }
}

fn is_sound_tasks(tasks: &[Tasks]) -> bool {
    tasks.len() <= WINDOW as usize
        && tasks.iter().all(|tasks| tasks.first <= tasks.last && tasks.last < limits::ARRAY_TASKS)
}

fn is_sound_task(lane: ShepherdId, job: JobId, tasks: Tasks, attempt: u32) -> bool {
    let is_numbered = !lane.is_local() && (JobId::MIN..=JobId::MAX).contains(&job) && (1..u32::MAX).contains(&attempt);
    is_numbered && is_sound_tasks(&[tasks]) && tasks.count() <= WINDOW
}

impl<C> Down<C> {
    fn is_sound(&self) -> bool {
        match self {
            Self::Offer(offer, _) => is_sound_task(offer.lane, offer.job, Tasks::one(offer.position), offer.attempt),
            Self::Message(ToHost::More(more)) => is_sound_task(more.lane, more.job, more.tasks, more.attempt),
            Self::Message(ToHost::Inquire { tasks, .. }) => is_sound_tasks(tasks),
            Self::Message(ToHost::Signal { position, .. }) => *position < limits::ARRAY_TASKS,
            Self::Message(ToHost::Steer { position, time_limit, .. }) => {
                *position < limits::ARRAY_TASKS && *time_limit <= Some(limits::DURATION)
            }
            _ => true,
        }
    }
}

impl Up {
    fn is_sound(&self) -> bool {
        match self {
            Self::Message(ToHome::Returned { tasks, .. }) => is_sound_tasks(tasks),
            Self::Message(ToHome::Started { position, .. } | ToHome::Ended { position, .. }) => {
                *position < limits::ARRAY_TASKS
            }
            Self::Message(ToHome::Load(load)) => {
                load.capacity.gpus.len() <= 1024 && load.capacity.cores.len() <= 1 << 16
            }
            _ => true,
        }
    }
}

impl Channel {
    fn new(site: &Arc<Site>, peer: HostId) -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        Self { site: site.clone(), peer, serial: SERIALS.fetch_add(1, Ordering::Relaxed) }
    }

    fn tell(&self, event: Event) {
        self.site.tell(Input::Channel { peer: self.peer, serial: self.serial, event });
    }

    fn split(&self, io: Box<dyn Io>, most_bytes: usize) -> (Lines, WriteHalf<Box<dyn Io>>) {
        let (reader, writer) = tokio::io::split(io);
        let patience = (self.peer != HostId::HERE).then_some(SILENT_AFTER);
        (
            Lines { reader: BufReader::with_capacity(PIECE_BYTES, reader), line: Vec::new(), most_bytes, patience },
            writer,
        )
    }

    /// Empty when a heartbeat is due. It fails when the engine is done with the connection.
    async fn next<T>(&self, outbox: &mut UnboundedReceiver<T>) -> io::Result<Vec<T>> {
        let mut batch = Vec::new();
        match within((self.peer != HostId::HERE).then_some(BEAT_EVERY), outbox.recv_many(&mut batch, BATCH)).await {
            Some(0) => Err(io::Error::other("it was closed here")),
            _ => Ok(batch),
        }
    }

    async fn as_home(&self, io: Box<dyn Io>) -> io::Result<()> {
        let ((mut lines, mut writer), (sender, mut outbox)) = (self.split(io, REPORT_BYTES), unbounded_channel());
        self.tell(Event::HostConnected(sender));
        let speak = async {
            loop {
                let mut bytes = Vec::new();
                for outgoing in self.next(&mut outbox).await? {
                    let down = match outgoing {
                        Outgoing::Message(message) => Down::Message(message),
                        Outgoing::Offer(parts) => {
                            let (offer, job, launch) = *parts;
                            let cargo = Cargo::pack(&self.site, self.peer, &offer, job, launch).await;
                            Down::Offer(offer, cargo)
                        }
                    };
                    crate::api::push_line(&mut bytes, &down);
                }
                if bytes.is_empty() {
                    crate::api::push_line(&mut bytes, &Down::<()>::Beat);
                }
                writer.write_all(&bytes).await?;
                writer.flush().await?;
            }
        };
        let hear = async {
            let mut sent_at = Time::now();
            loop {
                let mut messages = Vec::new();
                for up in lines.batch::<Up>().await? {
                    match up {
                        up if !up.is_sound() => return Err(malformed("it has impossible values")),
                        Up::Clock(at) => sent_at = at,
                        Up::Message(message) => messages.push((sent_at, message)),
                    }
                }
                if !messages.is_empty() {
                    self.tell(Event::FromHost(messages));
                }
            }
        };
        tokio::select! { result = speak => result, result = hear => result }
    }

    async fn as_host(&self, io: Box<dyn Io>, is_counted: &mut bool) -> io::Result<()> {
        let ((mut lines, mut writer), (sender, mut outbox)) =
            (self.split(io, limits::MESSAGE_BYTES), unbounded_channel());
        self.tell(Event::HomeConnected(sender));
        let speak = async {
            loop {
                let (batch, mut bytes) = (self.next(&mut outbox).await?, Vec::new());
                let ups = [Up::Clock(Time::now())].into_iter().chain(batch.into_iter().map(Up::Message));
                ups.for_each(|up| crate::api::push_line(&mut bytes, &up));
                writer.write_all(&bytes).await?;
                writer.flush().await?;
            }
        };
        let hear = async {
            loop {
                let mut messages = Vec::new();
                for down in lines.batch::<Down<serde_json::Value>>().await? {
                    match down {
                        down if !down.is_sound() => return Err(malformed("it has impossible values")),
                        Down::Beat => {}
                        Down::Message(message) => messages.push(Incoming::Message(message)),
                        Down::Offer(offer, cargo) => {
                            let visitor = reception::receive(&self.site, self.peer, &cargo).await;
                            messages.push(Incoming::Offer(Box::new((offer, visitor))));
                        }
                    }
                }
                if !messages.is_empty() {
                    self.tell(Event::FromHome(messages));
                }
                // The head has heard this host's greeting by now.
                if !*is_counted && self.site.standing().head() == Some(self.peer) {
                    *is_counted = true;
                    self.site.cluster.head_connections.send_modify(|count| *count += 1);
                }
            }
        };
        tokio::select! { result = speak => result, result = hear => result }
    }
}

/// Runs until the engine ends it.
pub(crate) async fn keep_contact(site: Arc<Site>, host: HostId) {
    let (mut pause, mut last_failure) = (REDIAL_EVERY.0, String::new());
    loop {
        let (channel, began) = (Channel::new(&site, host), tokio::time::Instant::now());
        let failure = match dial::connect(&site, host, Protocol::Custody).await {
            Ok(io) => {
                let why = channel.as_home(io).await.err().map(|error| dial::cause_of(&error)).unwrap_or_default();
                format!("lost {}: {why}", site.standing().describe(host))
            }
            Err(refusal) => refusal.message,
        };
        channel.tell(Event::HostLost);
        if began.elapsed() > SILENT_AFTER {
            (pause, last_failure) = (REDIAL_EVERY.0, String::new());
        }
        if std::mem::replace(&mut last_failure, failure.clone()) != failure {
            tracing::warn!("{failure}");
        }
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            () = site.cluster.sign_of(host) => {}
        }
        pause = (pause * 2).min(REDIAL_EVERY.1);
    }
}

pub(super) async fn attend_home(site: Arc<Site>, home: HostId, io: Box<dyn Io>) {
    let (channel, mut is_counted) = (Channel::new(&site, home), false);
    let _ = site.cluster.seen.send(home);
    if let Some(error) = channel.as_host(io, &mut is_counted).await.err().filter(|_| home != HostId::HERE) {
        tracing::warn!("the connection from {} has ended: {}", site.standing().describe(home), dial::cause_of(&error));
    }
    site.cluster.head_connections.send_modify(|count| *count -= u32::from(is_counted));
    channel.tell(Event::HomeLost);
}
