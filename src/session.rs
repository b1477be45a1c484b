//! A command's way to the daemon: starting one if need be, and outlasting its restarts.

use std::time::{Duration, Instant};

use anyhow::Result;
use qyard_client::{Client, Error};
use qyard_host::{Home, background};
use qyard_model::api::TaskQuery;
use qyard_model::{JobRef, Target};

/// A command that has been waiting leaves whoever stopped the daemon this long to start the next.
const RESTART_GRACE: Duration = Duration::from_secs(1);
/// Nobody but root can start a shared daemon, which may take a while to come back from an upgrade.
const SHARED_RESTART: Duration = Duration::from_secs(300);
/// Losses in a row, each soon after the one before, after which a command gives up.
const MOST_QUICK_LOSSES: u32 = 20;

pub(crate) struct Session {
    home: Home,
    client: Option<Client>,
}

impl Session {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self { home: Home::find()?, client: None })
    }

    pub(crate) fn home(&self) -> &Home {
        &self.home
    }

    /// For a request that must not be made twice.
    pub(crate) fn once<T, E: Into<anyhow::Error>>(
        &mut self,
        request: impl FnOnce(&mut Client) -> Result<T, E>,
    ) -> Result<T> {
        let mut client = match self.client.take() {
            Some(client) => client,
            None => Client::new(background::connect_or_start(&self.home)?),
        };
        let value = request(&mut client).map_err(Into::into)?;
        self.client = Some(client);
        Ok(value)
    }

    /// Makes the request again whenever the connection is lost.
    pub(crate) fn ask<T, E: Into<anyhow::Error>>(
        &mut self,
        mut request: impl FnMut(&mut Client) -> Result<T, E>,
    ) -> Result<T> {
        let mut quick_losses = 0;
        loop {
            let began = Instant::now();
            match self.once(&mut request) {
                Err(error)
                    if matches!(error.downcast_ref(), Some(Error::Lost(_))) && quick_losses < MOST_QUICK_LOSSES =>
                {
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

    fn await_successor(&mut self, at_most: Duration) -> Result<()> {
        let (began, mut has_told) = (Instant::now(), false);
        while self.client.is_none() && began.elapsed() < at_most {
            if began.elapsed() > RESTART_GRACE * 2 && !std::mem::replace(&mut has_told, true) {
                crate::terminal::say("the shared daemon has stopped; waiting for it to come back");
            }
            std::thread::sleep(Duration::from_millis(if has_told { 250 } else { 10 }));
            self.client = background::connect(&self.home)?.map(Client::new);
        }
        Ok(())
    }

    /// Turns `last` into a number, for a command that asks more than once.
    pub(crate) fn pin(&mut self, target: Target) -> Result<Target> {
        if target.jobs != JobRef::Last {
            return Ok(target);
        }
        let first = self.ask(|client| client.tasks(target, TaskQuery { limit: Some(1), ..TaskQuery::default() }))?;
        Ok(Target { jobs: first.first().map_or(target.jobs, |task| task.id.jobs), ..target })
    }
}
