//! The engine's end of the channels to hosts and homes.

use std::collections::HashMap;
use std::sync::Arc;

use qyard_core::Bar;
use qyard_host::machine;
use qyard_model::custody::{Offer, TaskResult, ToHome, ToHost};
use qyard_model::ledger::Job;
use qyard_model::{Bytes, HostId, Outcome, Reason, Tasks, Time};
use qyard_store::Result;
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::AbortHandle;

use super::Engine;
use crate::cluster::Standing;
use crate::cluster::channel::{self, Event, Incoming, Outgoing};

const INCARNATION_KEY: &str = "incarnation";

/// Dropping a sender closes its connection.
#[derive(Default)]
pub(super) struct Peers {
    dialers: HashMap<HostId, AbortHandle>,
    hosts: HashMap<HostId, (u64, UnboundedSender<Outgoing>)>,
    homes: HashMap<HostId, (u64, UnboundedSender<ToHome>)>,
    // What the open transaction holds up.
    to_dial: Vec<HostId>,
    to_hosts: Vec<(UnboundedSender<Outgoing>, Outgoing)>,
    to_homes: Vec<(UnboundedSender<ToHome>, ToHome)>,
}

impl Drop for Peers {
    fn drop(&mut self) {
        self.dialers.values().for_each(AbortHandle::abort);
    }
}

impl Peers {
    pub(super) fn is_waiting(&self) -> bool {
        let is_urgent = |(_, outgoing): &(_, Outgoing)| !matches!(outgoing, Outgoing::Message(ToHost::Done(_)));
        !self.to_dial.is_empty() || !self.to_homes.is_empty() || self.to_hosts.iter().any(is_urgent)
    }

    /// Whether anything at all is held up.
    pub(super) fn has_mail(&self) -> bool {
        !self.to_hosts.is_empty()
    }

    pub(super) fn dial(&mut self, host: HostId) {
        self.to_dial.push(host);
    }

    fn tell_host(&mut self, host: HostId, outgoing: Outgoing) {
        self.to_hosts.extend(self.hosts.get(&host).map(|(_, sender)| (sender.clone(), outgoing)));
    }

    pub(super) fn tell_home(&mut self, home: HostId, message: ToHome) {
        let Some((_, sender)) = self.homes.get(&home) else { return };
        // It promises nothing, so it needs no commit.
        if matches!(message, ToHome::Busyness { .. }) && self.to_homes.is_empty() {
            let _ = sender.send(message);
        } else {
            self.to_homes.push((sender.clone(), message));
        }
    }
}

impl Engine {
    /// After a commit.
    pub(super) fn release_to_peers(&mut self) {
        let peers = &mut self.peers;
        peers.to_hosts.drain(..).for_each(|(sender, outgoing)| drop(sender.send(outgoing)));
        peers.to_homes.drain(..).for_each(|(sender, message)| drop(sender.send(message)));
        for host in peers.to_dial.drain(..) {
            let dialer = tokio::spawn(channel::keep_contact(self.site.clone(), host)).abort_handle();
            peers.dialers.insert(host, dialer).iter().for_each(AbortHandle::abort);
        }
    }

    pub(super) fn hear_channel(&mut self, now: Time, peer: HostId, serial: u64, event: Event) -> Result<()> {
        if matches!(event, Event::FromHome(_)) {
            self.flush()?;
        }
        let (Some(core), peers) = (&mut self.core, &mut self.peers) else { return Ok(()) };
        let [is_host, is_home] =
            [peers.hosts.get(&peer).map(|it| it.0), peers.homes.get(&peer).map(|it| it.0)].map(|it| it == Some(serial));
        match event {
            _ if peer != HostId::HERE && self.standing.member(peer).is_none() => {}
            Event::HostConnected(sender) => {
                peers.hosts.insert(peer, (serial, sender)).into_iter().for_each(|_| core.host_lost_contact(peer));
            }
            Event::FromHost(messages) if is_host => {
                messages.into_iter().for_each(|(at, message)| core.hear_host(now, peer, at, message))
            }
            Event::HostLost if is_host || !peers.hosts.contains_key(&peer) => {
                peers.hosts.remove(&peer);
                core.host_lost_contact(peer);
            }
            Event::HomeConnected(sender) => {
                peers.homes.insert(peer, (serial, sender));
                core.home_connected(peer);
            }
            Event::FromHome(messages) if is_home => {
                for incoming in messages {
                    match incoming {
                        Incoming::Offer(offer) => core.offered(now, peer, &offer.0, offer.1),
                        Incoming::Message(message) => core.hear_home(now, peer, message, &*self.store)?,
                    }
                }
            }
            Event::HomeLost if is_home => {
                peers.homes.remove(&peer);
                core.home_lost_contact(peer);
            }
            _ => {}
        }
        Ok(())
    }

    /// As `stage`.
    pub(super) fn stage_offer(&mut self, now: Time, host: HostId, offer: Offer, job: Job) -> Result<bool> {
        let keeps_too_much = self.keeps_too_much(job.owner)?;
        let Some(core) = &mut self.core else { return Ok(true) };
        let Offer { lane, position, .. } = offer;
        if keeps_too_much {
            core.withhold(lane, job.owner, Bar::KeepsTooMuch);
            return Ok(false);
        }
        match self.store.launch(job.id, Tasks::one(position)) {
            Ok(launch) => self.peers.tell_host(host, Outgoing::Offer(Box::new((offer, job, launch)))),
            Err(error) if error.is_damaged_record() => {
                tracing::error!("job {} cannot be offered: {error}", job.id);
                let outcome = Outcome::without_exit(Reason::Damaged);
                let result = TaskResult { outcome, started_at: None, ended_at: now, run: None, remark: None };
                core.hear_host(now, host, now, ToHome::Ended { lane, position, result });
                return Ok(false);
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    pub(super) fn stage_message(&mut self, host: HostId, mut message: ToHost) -> Result<()> {
        if let ToHost::More(more) = &mut message {
            // Without lines that are damaged, the host fails the tasks as damaged.
            let read =
                || self.store.spec(more.job)?.has_lines.then(|| self.store.lines(more.job, more.tasks)).transpose();
            let lines = read().or_else(|error| if error.is_damaged_record() { Ok(None) } else { Err(error) })?;
            more.lines =
                lines.map(|lines| Bytes(lines.iter().flat_map(|line| [&**line, b"\n"]).flatten().copied().collect()));
        }
        self.peers.tell_host(host, Outgoing::Message(message));
        Ok(())
    }

    /// Puts a new standing in force.
    pub(super) fn stand(&mut self, now: Time, standing: Arc<Standing>) -> Result<()> {
        let (core, store) = self.parts()?;
        standing.record.save(store)?;
        let known = standing.known_hosts();
        core.set_hosts(now, &known);
        self.peers.dialers.retain(|host, dialer| known.contains_key(host) || (dialer.abort(), false).1);
        self.peers.hosts.retain(|host, _| known.contains_key(host));
        // On joining or leaving, this host greets itself anew.
        let is_same_cluster = self.standing.is_in_cluster() == standing.is_in_cluster();
        for (home, _) in self.peers.homes.extract_if(|home, _| !known.contains_key(home) || !is_same_cluster) {
            self.core.iter_mut().for_each(|core| core.home_lost_contact(home));
        }
        self.standing = standing.clone();
        self.after_commit(|site| drop(site.cluster.standing.send_replace(standing)));
        Ok(())
    }

    /// Tells a core that has just been rebuilt who it is. A store in another file is a copy, or was repaired.
    pub(super) fn introduce_cluster(&mut self, now: Time) -> Result<()> {
        self.standing = self.site.standing();
        self.standing.record.save(&mut self.store)?;
        let file = machine::file_identity(&self.site.home.database())?;
        let stored = self.store.meta(INCARNATION_KEY)?;
        let known = stored.as_ref().and_then(|text| text.strip_suffix(&format!(" {file}"))?.parse().ok());
        let incarnation = known.map_or_else(|| machine::random().map(u64::cast_signed), Ok)?;
        let Some(core) = &mut self.core else { return Ok(()) };
        core.set_incarnation(incarnation);
        if known.is_none() {
            core.doubt_the_past();
            self.store.set_meta(INCARNATION_KEY, &format!("{incarnation} {file}"))?;
        }
        core.set_hosts(now, &self.standing.known_hosts());
        Ok(())
    }
}
