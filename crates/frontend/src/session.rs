//! A command's way to the daemon: starting one if need be, and outlasting its restarts.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use qyard_client::{Client, Error};
use qyard_host::{Home, background};
use qyard_model::api::{Action, Control, ControlResult, Selection, TaskQuery};
use qyard_model::{HostName, JobRef, RefusalKind, Target};

/// A command that has been waiting leaves whoever stopped the daemon this long to start the next.
const RESTART_GRACE: Duration = Duration::from_secs(1);
/// Nobody but root can start a shared daemon, which may take a while to come back from an upgrade.
const SHARED_RESTART: Duration = Duration::from_secs(300);
/// Losses in a row, each soon after the one before, after which a command gives up.
const MOST_QUICK_LOSSES: u32 = 20;

/// How long a command that may have been carried out tries to find out, once the host that it was for is gone.
const HOST_RESTART: Duration = Duration::from_secs(5);
const HOST_RETRY_EVERY: Duration = Duration::from_millis(200);

/// How long a command that tools call in a loop waits for the next piece of an answer.
const BRIEF: Duration = Duration::from_secs(15);

/// From `--host`, which holds for all of the command.
pub static HOST: OnceLock<HostName> = OnceLock::new();

pub struct Session {
    home: Home,
    host: Option<HostName>,
    /// How long it waits for another host to come back.
    patience: Duration,
    has_been_answered: bool,
    is_brief: bool,
    client: Option<Client>,
}

impl Session {
    pub fn new() -> Result<Self> {
        Ok(Self {
            home: Home::find()?,
            host: HOST.get().copied(),
            patience: HOST_RESTART,
            has_been_answered: false,
            is_brief: false,
            client: None,
        })
    }

    /// For a command that lasts as long as a job, and so outlasts a restart of another host too.
    pub fn patient() -> Result<Self> {
        Ok(Self { patience: SHARED_RESTART, ..Self::new()? })
    }

    /// For a command that fails, rather than wait for a daemon that hangs.
    pub fn brief() -> Result<Self> {
        Ok(Self { is_brief: true, ..Self::new()? })
    }

    /// For the host itself, whatever `--host` says.
    pub fn at(self, host: HostName) -> Self {
        Self { host: Some(host), ..self }
    }

    /// Takes the host off `queue@host`, and goes there.
    pub fn follow(&mut self, queue: &mut Option<String>) -> Result<()> {
        if let Some((name, host)) = queue.as_ref().and_then(|queue| queue.split_once('@')) {
            let host = host.parse()?;
            anyhow::ensure!(
                self.host.is_none_or(|own| own == host),
                crate::Usage(format!("the queue is on {host}, and --host names another"))
            );
            (self.host, *queue) = (Some(host), Some(name.into()));
        }
        Ok(())
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    /// For a request that must not be made twice.
    pub fn once<T, E: Into<anyhow::Error>>(&mut self, request: impl FnOnce(&mut Client) -> Result<T, E>) -> Result<T> {
        let client = match self.client.take() {
            Some(client) => client,
            None => Client::new(background::connect_or_start(&self.home)?),
        };
        let mut client = client.for_host(self.host);
        if self.is_brief {
            client.set_patience(BRIEF)?;
        }
        let value =
            request(&mut client).map_err(Into::into).map_err(|error: anyhow::Error| match error.downcast_ref() {
                Some(Error::Lost(cause)) if self.is_brief && cause.kind() == std::io::ErrorKind::WouldBlock => {
                    anyhow::anyhow!("the daemon has not answered for {} seconds", BRIEF.as_secs())
                }
                _ => error,
            })?;
        (self.client, self.has_been_answered) = (Some(client), true);
        Ok(value)
    }

    /// Makes the request again whenever the connection is lost.
    pub fn ask<T, E: Into<anyhow::Error>>(
        &mut self,
        mut request: impl FnMut(&mut Client) -> Result<T, E>,
    ) -> Result<T> {
        let (mut quick_losses, mut lost_at, mut has_told) = (0, None, false);
        loop {
            let began = Instant::now();
            match self.once(&mut request) {
                Err(error)
                    if is_unreachable(&error)
                        && (lost_at.is_some() || self.patience > HOST_RESTART && self.has_been_answered) =>
                {
                    let waited = lost_at.get_or_insert(began).elapsed();
                    if waited > self.patience {
                        return Err(
                            error.context("if the command changes anything, that may or may not have been done")
                        );
                    }
                    if waited > HOST_RESTART && !std::mem::replace(&mut has_told, true) {
                        crate::say(format_args!("{error}; waiting for it to come back"));
                    }
                    std::thread::sleep(HOST_RETRY_EVERY);
                }
                Err(error)
                    if matches!(error.downcast_ref(), Some(Error::Lost(_))) && quick_losses < MOST_QUICK_LOSSES =>
                {
                    lost_at = Some(if self.patience > HOST_RESTART { Instant::now() } else { began });
                    quick_losses = if began.elapsed() < RESTART_GRACE / 4 { quick_losses + 1 } else { 0 };
                    self.await_successor(if self.home.is_shared() {
                        if quick_losses == 0 { SHARED_RESTART } else { SHARED_RESTART / 10 }
                    } else if quick_losses == 0 {
                        RESTART_GRACE
                    } else {
                        Duration::from_millis(10) * quick_losses
                    })?;
                }
                result => return result,
            }
        }
    }

    pub fn control(&mut self, control: &Control) -> Result<ControlResult> {
        match control.action {
            // Made twice, these could run a quick job twice, or signal it twice.
            Action::Retry(_) | Action::Requeue { .. } | Action::Signal(_) => {
                // A job that requeues itself is ended at once, and this command with it, perhaps before it has its answer.
                if matches!(control.action, Action::Requeue { .. }) && std::env::var_os("QYARD_JOB_ID").is_some() {
                    signal_hook::flag::register(signal_hook::consts::SIGTERM, Arc::new(AtomicBool::new(false)))?;
                }
                self.once(|client| client.control(control))
            }
            _ => self.ask(|client| client.control(control)),
        }
    }

    fn await_successor(&mut self, at_most: Duration) -> Result<()> {
        let (began, mut has_told) = (Instant::now(), false);
        while self.client.is_none() && began.elapsed() < at_most {
            if began.elapsed() > RESTART_GRACE * 2 && !std::mem::replace(&mut has_told, true) {
                crate::say("the shared daemon has stopped; waiting for it to come back");
            }
            std::thread::sleep(Duration::from_millis(if has_told { 250 } else { 10 }));
            self.client = background::connect(&self.home)?.map(Client::new);
        }
        Ok(())
    }

    /// Turns `last` into a number, for a command that asks more than once.
    pub fn pin(&mut self, target: Target) -> Result<Target> {
        if target.jobs != JobRef::Last {
            return Ok(target);
        }
        let first = self.ask(|client| client.tasks(target, TaskQuery { limit: Some(1), ..TaskQuery::default() }))?;
        Ok(first.first().map_or(target, |task| Target { indices: target.indices, ..task.id }))
    }
}

fn is_unreachable(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Refused(refusal)) if refusal.kind == RefusalKind::Unreachable)
}

/// One for each home that the ids name.
pub fn by_home(mut selection: Selection) -> Vec<Selection> {
    let mut ids = std::mem::take(&mut selection.ids);
    ids.sort_by_key(|id| id.host);
    let parts = ids.chunk_by(|a, b| a.host == b.host).map(|ids| Selection { ids: ids.into(), ..selection.clone() });
    if ids.is_empty() { vec![selection] } else { parts.collect() }
}
