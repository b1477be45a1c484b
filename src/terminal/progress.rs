//! A progress bar on standard error. The usual crate for one would link the maths library, whose
//! loading every command would then pay for.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use qyard_model::api::Progress;
use qyard_model::units::format_duration;

const CELLS: u64 = 24;
const CLEAR_LINE: &str = "\r\x1b[K";

/// Leaves no trace once it is dropped.
pub(crate) struct ProgressBar(Option<(mpsc::Sender<Progress>, JoinHandle<()>)>);

impl ProgressBar {
    pub(crate) fn start() -> Self {
        let (sender, updates) = mpsc::channel();
        let painter = thread::spawn(move || {
            let (began, mut progress) = (Instant::now(), updates.recv().ok());
            while let Some(shown) = progress {
                let room = qyard_host::terminal::columns(io::stderr()).unwrap_or(80) - 1;
                let line: String = line(&shown, began.elapsed()).chars().take(room).collect();
                let _ = io::stderr().write_all(format!("{CLEAR_LINE}{line}").as_bytes());
                progress = match updates.recv_timeout(Duration::from_secs(1)) {
                    Err(RecvTimeoutError::Timeout) => Some(shown),
                    update => update.ok(),
                };
            }
            let _ = io::stderr().write_all(CLEAR_LINE.as_bytes());
        });
        Self(Some((sender, painter)))
    }

    pub(crate) fn show(&self, progress: &Progress) {
        self.0.iter().for_each(|(sender, _)| drop(sender.send(progress.clone())));
    }
}

impl Drop for ProgressBar {
    fn drop(&mut self) {
        if let Some((sender, painter)) = self.0.take() {
            drop(sender);
            let _ = painter.join();
        }
    }
}

fn line(progress: &Progress, elapsed: Duration) -> String {
    let filled = (progress.finished * CELLS / progress.total.max(1)).min(CELLS);
    let bar = "█".repeat(filled as usize) + &"░".repeat((CELLS - filled) as usize);
    let notes = super::setbacks(progress.failed, progress.cancelled, progress.held);
    let elapsed = format_duration(Duration::from_secs(elapsed.as_secs().max(1)));
    format!("{bar} {}/{} done{notes}  {elapsed}", progress.finished, progress.total)
}
