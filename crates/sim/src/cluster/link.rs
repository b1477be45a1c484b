//! A home's connection to a host, and what becomes of the messages on it.

use std::collections::VecDeque;

use fastrand::Rng;
use qyard_model::custody::{Offer, ToHome, ToHost};
use qyard_model::ledger::Job;
use qyard_model::{Spec, Time};

use super::guests::Origin;

#[derive(Clone)]
pub(super) struct Proposal {
    pub(super) offer: Offer,
    pub(super) job: Job,
    pub(super) spec: Spec,
    pub(super) origin: Origin,
}

#[derive(Clone)]
pub(super) enum FromHome {
    Offer(Box<Proposal>),
    Other(ToHost),
}

/// One direction.
pub(super) struct Wire<T> {
    in_order: VecDeque<T>,
    /// These may turn up at any later time, on any later connection.
    strays: Vec<T>,
    /// Since the connection was made, something was lost or came out of turn.
    is_garbled: bool,
}

impl<T> Default for Wire<T> {
    fn default() -> Self {
        Self { in_order: VecDeque::new(), strays: Vec::new(), is_garbled: false }
    }
}

impl<T: Clone> Wire<T> {
    pub(super) fn send(&mut self, message: T) {
        self.in_order.push_back(message);
    }

    /// Of every thousand messages, `mishaps` are lost, repeated or held back.
    pub(super) fn receive(&mut self, rng: &mut Rng, mishaps: u32) -> Option<T> {
        if !self.strays.is_empty() && (mishaps == 0 || rng.u8(..12) == 0) {
            self.is_garbled = true;
            return Some(self.strays.swap_remove(rng.usize(..self.strays.len())));
        }
        let message = self.in_order.pop_front()?;
        if rng.u32(..1000) >= mishaps {
            return Some(message);
        }
        self.is_garbled = true;
        let (arrives_now, arrives_later) = [(false, false), (false, true), (true, true)][rng.usize(..3)];
        self.strays.extend(arrives_later.then(|| message.clone()));
        arrives_now.then_some(message).or_else(|| self.receive(rng, mishaps))
    }

    fn cut(&mut self, rng: &mut Rng, leaves_strays: bool) {
        self.strays.extend(self.in_order.drain(..).filter(|_| leaves_strays && rng.bool()));
        self.is_garbled = false;
    }

    fn is_empty(&self) -> bool {
        self.in_order.is_empty() && self.strays.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Link {
    /// The home's daemon keeps it, or tries to.
    pub(super) is_wanted: bool,
    /// The home has lost its store, and is assumed to call this host again, however often it restarts.
    pub(super) is_call_assumed: bool,
    pub(super) is_up: bool,
    /// Each end finds out in its own time that it is down.
    pub(super) seems_up_to_home: bool,
    pub(super) seems_up_to_host: bool,
    pub(super) to_host: Wire<FromHome>,
    /// With the time of sending.
    pub(super) to_home: Wire<(Time, ToHome)>,
    /// For the flaw that takes silence for a no.
    pub(super) offers: Vec<Offer>,
}

impl Link {
    pub(super) fn cut(&mut self, rng: &mut Rng, leaves_strays: bool) {
        self.is_up = false;
        self.to_host.cut(rng, leaves_strays);
        self.to_home.cut(rng, leaves_strays);
    }

    pub(super) fn is_garbled(&self) -> bool {
        self.to_host.is_garbled || self.to_home.is_garbled
    }

    /// Nothing more will happen on it unless something is sent.
    pub(super) fn is_quiet(&self) -> bool {
        match self.is_up {
            true => self.to_host.is_empty() && self.to_home.is_empty() && !self.is_garbled(),
            false => !self.is_wanted && !self.seems_up_to_host,
        }
    }
}
