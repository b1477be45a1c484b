//! The shepherd's end of its connection to whichever daemon is current.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use qyard_model::shepherd::{Order, Report, WINDOW};

use crate::{machine, socket, wire};

/// Results of short tasks travel together, so that the daemon is not woken for each.
const BATCH_FOR: Duration = Duration::from_millis(10);

const CHECK_SOCKET_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Link {
    listener: UnixListener,
    daemon: Option<UnixStream>,
    received: Vec<u8>,
    unsent: Vec<u8>,
    unsent_count: u32,
    send_by: Option<Instant>,
    /// Every result that may not be durable yet, to be told again to a new daemon.
    recent: VecDeque<Report>,
}

impl Link {
    pub(super) fn new(listener: UnixListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let (received, unsent) = Default::default();
        Ok(Self { listener, daemon: None, received, unsent, unsent_count: 0, send_by: None, recent: VecDeque::new() })
    }

    pub(super) fn is_connected(&self) -> bool {
        self.daemon.is_some()
    }

    pub(super) fn descriptors(&self) -> (BorrowedFd<'_>, Option<BorrowedFd<'_>>) {
        (self.listener.as_fd(), self.daemon.as_ref().map(AsFd::as_fd))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        if self.is_connected() { self.send_by } else { Some(Instant::now() + CHECK_SOCKET_EVERY) }
    }

    /// A cleaner of `/tmp` may have deleted the socket that the next daemon will call.
    pub(super) fn stay_reachable(&mut self, path: &Path) {
        if !path.exists()
            && let Ok(listener) = socket::listen(path)
            && listener.set_nonblocking(true).is_ok()
        {
            self.listener = listener;
        }
    }

    /// Takes the caller as the daemon, in place of any other.
    pub(super) fn accept(&mut self) {
        let caller = self.listener.accept().ok().map(|(stream, _)| stream);
        self.daemon = caller.filter(|stream| socket::peer(stream).is_ok_and(|peer| peer == machine::user()));
        self.received.clear();
        self.unsent.clear();
        self.recent.iter().for_each(|report| wire::encode(report, &mut self.unsent));
        self.send();
    }

    pub(super) fn receive(&mut self) -> Vec<Order> {
        let mut buffer = [0; 16 << 10];
        let orders = match self.daemon.as_mut().map(|daemon| daemon.read(&mut buffer)) {
            Some(Ok(count @ 1..)) => {
                self.received.extend(&buffer[..count]);
                wire::decode(&mut self.received).ok()
            }
            _ => None,
        };
        if orders.is_none() {
            self.daemon = None;
        }
        orders.unwrap_or_default()
    }

    pub(super) fn send_now(&mut self, report: Report) {
        wire::encode(&report, &mut self.unsent);
        self.send();
    }

    pub(super) fn send_later(&mut self, result: Report) {
        if self.recent.len() == WINDOW as usize {
            self.recent.pop_front();
        }
        self.recent.push_back(result);
        wire::encode(&result, &mut self.unsent);
        self.unsent_count += 1;
        self.send_by.get_or_insert_with(|| Instant::now() + BATCH_FOR);
    }

    /// The daemon hears of results in time to grant more before `unstarted` tasks run out.
    pub(super) fn send_if_due(&mut self, unstarted: u32) {
        if self.send_by.is_some_and(|at| self.unsent_count >= unstarted || at <= Instant::now()) {
            self.send();
        }
    }

    fn send(&mut self) {
        if self.daemon.as_mut().is_some_and(|daemon| daemon.write_all(&self.unsent).is_err()) {
            self.daemon = None;
        }
        self.unsent.clear();
        (self.unsent_count, self.send_by) = (0, None);
    }
}
