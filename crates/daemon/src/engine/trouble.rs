//! What keeps the daemon from taking or starting jobs, and when to try again.
//!
//! While there is trouble nothing starts: a queue must not drain into failures that are the host's.

use std::time::{Duration, Instant};

use qyard_host::{Home, machine};
use qyard_model::Refusal;

/// With less than this free, a job could not keep its output.
const LEAST_FREE_BYTES: u64 = 256 << 10;
const MEASURE_EVERY: Duration = Duration::from_millis(20);
const RETRY_EVERY: Duration = Duration::from_millis(500);
const HIRE_BACKOFF: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(5));

#[derive(Default)]
pub(super) struct Trouble {
    disk: Option<String>,
    measured_at: Option<Instant>,
    /// With when the store may be read again.
    store: Option<(String, Instant)>,
    /// With when a shepherd may be hired again.
    shepherds: Option<(String, Instant)>,
    hire_backoff: Duration,
}

impl Trouble {
    pub(super) fn look_again(&mut self, home: &Home) {
        let now = Instant::now();
        self.shepherds.take_if(|(_, until)| *until <= now);
        if self.disk.is_none() && self.measured_at.is_some_and(|at| now < at + MEASURE_EVERY) {
            return;
        }
        self.measured_at = Some(now);
        let is_full = machine::free_bytes(&home.database()).is_some_and(|free| free < LEAST_FREE_BYTES);
        match (is_full, &self.disk) {
            (true, None) => {
                let message = format!(
                    "the disk that holds {} is full; free some space, or run `qyard prune`",
                    home.root().display()
                );
                tracing::warn!("{message}");
                self.disk = Some(message);
            }
            (false, Some(_)) => {
                tracing::info!("the disk has room again");
                self.disk = None;
            }
            _ => {}
        }
    }

    pub(super) fn store_failed(&mut self, message: String) {
        tracing::error!("{message}");
        self.store = Some((message, Instant::now() + RETRY_EVERY));
    }

    /// Forgets the store's failure once it is time to find out whether it has passed.
    pub(super) fn may_reload(&mut self) -> bool {
        self.store.take_if(|(_, at)| *at <= Instant::now());
        self.store.is_none()
    }

    pub(super) fn shepherd_failed(&mut self, cause: String) {
        let message = format!("cannot start jobs: {cause}");
        tracing::error!("{message}");
        self.hire_backoff = (self.hire_backoff * 2).clamp(HIRE_BACKOFF.0, HIRE_BACKOFF.1);
        self.shepherds = Some((message, Instant::now() + self.hire_backoff));
    }

    pub(super) fn shepherd_works(&mut self) {
        self.hire_backoff = Duration::ZERO;
    }

    /// Why nothing can be written down, if that is so.
    pub(super) fn of_storage(&self) -> Option<Refusal> {
        self.disk.as_ref().or(self.store.as_ref().map(|(message, _)| message)).map(Refusal::unavailable)
    }

    pub(super) fn describe(&self) -> Option<String> {
        self.of_storage().map(|refusal| refusal.message).or_else(|| Some(self.shepherds.as_ref()?.0.clone()))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let disk = self.disk.as_ref().and(self.measured_at).map(|at| at + RETRY_EVERY);
        [&self.store, &self.shepherds].into_iter().flatten().map(|(_, at)| *at).chain(disk).min()
    }
}
