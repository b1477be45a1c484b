//! The hosts of a cluster and their queues, and a count of what runs against the cluster's own limits.

use std::collections::BTreeMap;

use fastrand::Rng;
use qyard_model::{CLUSTER_QUEUE, Capacity, UserId};

use super::{HEAD, LARGEST, Seat};
use crate::site::Site;
use crate::truth::Known;
use crate::{Verdict, promise, users};

/// Each pipe is named for its method.
const METHODS: [&str; 4] = ["in-order", "round-robin", "least-load", "demand"];
const SHARED_LICENCE: &str = "floating";

pub(super) struct Layout {
    pub(super) seats: usize,
    head_runs_jobs: bool,
    has_machine_group: bool,
    licences: u32,
    cpus_per_user: Option<u32>,
    running_per_user: Option<u32>,
}

pub(super) fn name(seat: Seat) -> String {
    format!("Host{seat}")
}

impl Layout {
    pub(super) fn new(rng: &mut Rng) -> Self {
        Self {
            seats: rng.usize(3..=4),
            head_runs_jobs: rng.u8(..3) > 0,
            has_machine_group: rng.bool(),
            licences: rng.u32(1..=3),
            cpus_per_user: rng.bool().then(|| rng.u32(2..=6)),
            running_per_user: rng.bool().then(|| rng.u32(1..=4)),
        }
    }

    pub(super) fn furnish(&self, rng: &mut Rng, seat: Seat) -> (Capacity, Site) {
        let cpus = match seat {
            HEAD if !self.head_runs_jobs => 0,
            LARGEST => users::MOST_CPUS,
            _ => rng.u32(1..=4),
        };
        let mut site = Site::new(rng, seat != LARGEST);
        site.entrances = if cpus == 0 { Vec::new() } else { vec!["batch", "other", "sort"] };
        site.entrances.extend(METHODS.into_iter().chain(["demand", "loop"]));
        self.add_pipes(rng, seat, &mut site);
        if self.has_machine_group {
            site.set(None, "machine-group", Vec::from_iter((0..self.seats).rev().map(name)).join(","));
        }
        if seat == HEAD {
            self.add_cluster_queue(&mut site);
        }
        site.read();
        (users::host(cpus), site)
    }

    fn add_pipes(&self, rng: &mut Rng, seat: Seat, site: &mut Site) {
        let next = name((seat + 1) % self.seats);
        site.set(Some("sort"), "destinations", "other,third,batch");
        site.set(Some("sort"), "transparent", true);
        site.set(Some("relay"), "destinations", format!("batch@{next}"));
        site.set(Some("loop"), "destinations", format!("loop@{next}"));
        for method in METHODS {
            let destination = |_| {
                let queue = ["batch", "batch", "batch", "other", "sort", "relay", "loop", "demand"][rng.usize(..8)];
                format!("{queue}@{}", name(rng.usize(..self.seats)))
            };
            site.set(Some(method), "destinations", [(); 3].map(destination).join(","));
            site.set(Some(method), "method", method);
            site.set(Some(method), "transfers", rng.u32(2..5));
        }
        for pipe in METHODS.into_iter().chain(["sort", "relay", "loop"]) {
            site.set(Some(pipe), "retry-every", "700ms");
            site.set(Some(pipe), "lifetime", "2s");
        }
        site.set(Some("least-load"), "most-queued", rng.u32(..3));
        site.set(Some("least-load"), "full-wait", "100ms");
        site.set(Some("demand"), "reserved-transfers", rng.u32(..2));
        site.set(Some("demand"), "destination-wait", if rng.bool() { "1s" } else { "1h" });
        site.set(Some("batch"), "keep-limit", rng.u32(..2));
        site.set(Some("batch"), "deliver-wait", "500ms");
    }

    fn add_cluster_queue(&self, site: &mut Site) {
        site.set(Some(CLUSTER_QUEUE), "hosts", "all");
        site.set(Some("front"), "destinations", CLUSTER_QUEUE);
        site.set(Some("front"), "lifetime", "2s");
        site.set(None, &format!("cluster.resource.{SHARED_LICENCE}"), self.licences);
        for (key, most) in [("per-user.cpus", self.cpus_per_user), ("per-user.running", self.running_per_user)] {
            most.into_iter().for_each(|most| site.set(Some(CLUSTER_QUEUE), key, most));
        }
        site.entrances.extend([CLUSTER_QUEUE; 10].into_iter().chain(["front"]));
    }

    /// `running` has the job of each task from the cluster queue that really runs, on any host.
    pub(super) fn check_limits(&self, running: &[&Known]) -> Verdict {
        let (mut licences, mut by_user) = (0, BTreeMap::<UserId, (u32, u32)>::new());
        for Known { owner, settings, .. } in running {
            licences += settings.demand.extras().resources.get(SHARED_LICENCE).unwrap_or(&0);
            let (cpus, tasks) = by_user.entry(*owner).or_default();
            (*cpus, *tasks) = (*cpus + settings.demand.cpus, *tasks + 1);
        }
        promise!(licences <= self.licences, "{licences} of the cluster's {} licences are in use", self.licences);
        for (user, (cpus, tasks)) in by_user {
            promise!(self.cpus_per_user.is_none_or(|most| cpus <= most), "{user:?} has {cpus} CPUs of the cluster");
            promise!(self.running_per_user.is_none_or(|most| tasks <= most), "{user:?} runs {tasks} in the cluster");
        }
        Ok(())
    }
}
