//! What a daemon does between its core and its connections.

use qyard_core::Effect;
use qyard_model::custody::{Cause, Manner, Offer, Stage, ToHome, ToHost};
use qyard_model::{HostId, Tasks};

use super::guests::Origin;
use super::link::{FromHome, Link, Proposal};
use super::{Cluster, Flaw, HEAD, Seat};
use crate::{Verdict, sound};

fn path_to_home(message: &ToHome) -> Option<&'static str> {
    Some(match message {
        ToHome::Accepted { stages_in: true, .. } => "staging in",
        ToHome::StagingOut(_) => "staging out",
        ToHome::Demand(_) => "demanded",
        ToHome::Busyness { group, .. } if !group.is_empty() => "loads of a machine group",
        ToHome::Returned { cause, .. } => match cause {
            Cause::Recalled => "given back",
            Cause::NeverHad => "never had",
            Cause::Lost => "forgotten by its host",
            Cause::Busy(_) => "busy",
            Cause::Refused(_) => "refused",
            Cause::Redirected(_) => "redirected",
        },
        _ => return None,
    })
}

fn path_to_host(message: &ToHost) -> Option<&'static str> {
    Some(match message {
        ToHost::More(_) => "sent more",
        ToHost::Steer { cancelled: true, .. } => "cancelled on a host",
        ToHost::Steer { suspended: true, .. } => "suspended on a host",
        ToHost::Withdraw(_) => "withdrawn",
        _ => return None,
    })
}

impl Cluster {
    /// Carries out the effects that the host has let out.
    pub(super) fn send_from(&mut self, seat: Seat) {
        for effect in std::mem::take(&mut self.hosts[seat].machine.outbound) {
            let host = &mut self.hosts[seat];
            match effect {
                Effect::Dial(to) if host.roster.contains_key(&host.translate(to)) => {
                    self.links.entry((host.id, host.translate(to))).or_default().is_wanted = true;
                }
                Effect::Offer(to, offer, job) => {
                    let Some(link) = self.links.get_mut(&(host.id, host.translate(to))) else { continue };
                    let mut spec = sound(host.machine.store.spec(job.id));
                    let is_placed = offer.manner == Manner::Prompt;
                    spec.asked.take_if(|_| is_placed);
                    let origin = Origin { seat, incarnation: host.incarnation, job: job.id, is_placed };
                    link.offers.push((*offer).clone());
                    if link.is_up {
                        link.to_host.send(FromHome::Offer(Box::new(Proposal {
                            offer: *offer,
                            job: *job,
                            spec,
                            origin,
                        })));
                    }
                }
                Effect::ToHost(to, message) => {
                    let link = self.links.get_mut(&(host.id, host.translate(to))).filter(|link| link.is_up);
                    link.into_iter().for_each(|link| link.to_host.send(FromHome::Other(message.clone())));
                }
                Effect::ToHome(to, message) => {
                    let link = self.links.get_mut(&(host.translate(to), host.id)).filter(|link| link.is_up);
                    link.into_iter().for_each(|link| link.to_home.send((host.machine.now, message.clone())));
                }
                Effect::StageIn(guest) => drop(host.fetching.insert(guest)),
                Effect::Drain(failing, why) if seat == HEAD => {
                    let failing = host.translate(failing);
                    self.reached.note("drained itself");
                    self.set_drained(failing, Some(why));
                }
                _ => {}
            }
        }
    }

    /// The host reads up to `most` messages from each of its connections.
    pub(super) fn receive_at(&mut self, seat: Seat, most: usize) -> Verdict {
        let (id, mishaps) = (self.hosts[seat].id, self.weather.mishaps);
        for (home, host) in self.links.keys().copied().collect::<Vec<_>>() {
            for _ in 0..if host == id { most } else { 0 } {
                let link = self.links.get_mut(&(home, host)).filter(|link| link.is_up);
                let Some(message) = link.and_then(|link| link.to_host.receive(&mut self.rng, mishaps)) else { break };
                self.hear_home(seat, home, message)?;
            }
            for _ in 0..if home == id { most } else { 0 } {
                let link = self.links.get_mut(&(home, host)).filter(|link| link.is_up);
                let Some((sent_at, message)) = link.and_then(|link| link.to_home.receive(&mut self.rng, mishaps))
                else {
                    break;
                };
                path_to_home(&message).into_iter().for_each(|path| self.reached.note(path));
                let home = &mut self.hosts[seat];
                let (now, host) = (home.machine.now, home.translate(host));
                home.machine.input().hear_host(now, host, sent_at, message);
            }
        }
        Ok(())
    }

    fn hear_home(&mut self, seat: Seat, home: HostId, message: FromHome) -> Verdict {
        let (now, home) = (self.hosts[seat].machine.now, self.hosts[seat].translate(home));
        match message {
            FromHome::Offer(proposal) => self.receive_visitor(seat, home, *proposal),
            FromHome::Other(message) => {
                path_to_host(&message).into_iter().for_each(|path| self.reached.note(path));
                let (core, store) = self.hosts[seat].machine.input_with_history();
                core.hear_home(now, home, message, &**store).map_err(|refusal| refusal.message)?;
            }
        }
        Ok(())
    }

    /// The host finds out which of its connections are down, and dials those that it wants.
    pub(super) fn tend_links(&mut self, seat: Seat) {
        let id = self.hosts[seat].id;
        let down = self.links.iter().filter(|(_, link)| !link.is_up).map(|(ends, _)| *ends);
        for (home, host) in down.collect::<Vec<_>>() {
            if host == id && std::mem::take(&mut self.link(home, host).seems_up_to_host) {
                let home = self.hosts[seat].translate(home);
                self.hosts[seat].machine.input().home_lost_contact(home);
            }
            if home == id && std::mem::take(&mut self.link(home, host).seems_up_to_home) {
                self.lose_contact(seat, host);
            } else if home == id && self.link(home, host).is_wanted {
                self.dial(seat, host);
            }
        }
    }

    pub(super) fn link(&mut self, home: HostId, host: HostId) -> &mut Link {
        self.links.entry((home, host)).or_default()
    }

    fn dial(&mut self, seat: Seat, to: HostId) {
        let (home, is_cut_off) = (self.hosts[seat].id, self.hosts[seat].is_cut_off);
        let host = self.seat_of(to).map(|seat| &mut self.hosts[seat]);
        let Some(host) = host.filter(|host| host.is_cut_off == is_cut_off && host.roster.contains_key(&home)) else {
            return self.lose_contact(seat, to);
        };
        let known_as = host.translate(home);
        host.machine.input().home_connected(known_as);
        let link = self.link(home, to);
        (link.is_up, link.seems_up_to_home, link.seems_up_to_host) = (true, true, true);
    }

    fn lose_contact(&mut self, seat: Seat, host: HostId) {
        let offers = std::mem::take(&mut self.link(self.hosts[seat].id, host).offers);
        let home = &mut self.hosts[seat];
        let (now, host) = (home.machine.now, home.translate(host));
        for Offer { lane, position, .. } in
            offers.into_iter().filter(|_| self.flaw == Some(Flaw::HomeTakesSilenceForNo))
        {
            let (core, store) = home.machine.input_with_history();
            if sound(store.custodian(lane)) == Some((host, Stage::Offered)) {
                let no = ToHome::Returned { lane, tasks: vec![Tasks::one(position)], cause: Cause::NeverHad };
                core.hear_host(now, host, now, no);
            }
        }
        home.machine.input().host_lost_contact(host);
    }
}
