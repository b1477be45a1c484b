//! A queue, and what it makes of a job.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Forwarding, Intake, Network, Spread};
use crate::{
    Account, Amounts, Bytes, Demand, Extras, Limits, Measure, People, QueueId, Refusal, Settings, Spec, UserId,
};

#[derive(Clone, Debug, Default)]
pub struct Queue {
    pub name: String,
    pub priority: i32,
    pub is_closed: bool,
    pub is_paused: bool,
    pub allow: Option<People>,
    pub deny: People,
    pub is_pipe_only: bool,
    pub max: Amounts,
    pub default: Amounts,
    /// Those of `Config::caps` that its jobs count toward, narrowest first.
    pub caps: Vec<u32>,
    pub pin: bool,
    pub nice: Option<i8>,
    pub shell: Shell,
    pub hooks: Hooks,
    pub pipe: Option<Pipe>,
    pub spread: Option<Spread>,
    pub network: Option<Network>,
    pub intake: Intake,
    /// Its jobs may run on other hosts, so this one's size and limits do not bind them.
    pub leads_away: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Batch,
    Cluster,
    /// It moves jobs into other queues of this host.
    Pipe,
    Forwarding,
    Network,
}

/// What reads a shell line, or a script that names no interpreter.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shell {
    /// The one that the submitting command chose.
    #[default]
    Free,
    Login,
    Fixed(Bytes),
}

/// Programs that run as the daemon's owner around each task.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hooks {
    pub prologue: Option<Bytes>,
    pub epilogue: Option<Bytes>,
    pub time_limit: Duration,
}

impl Default for Hooks {
    fn default() -> Self {
        Self { prologue: None, epilogue: None, time_limit: Duration::from_secs(300) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pipe {
    /// Those on this host.
    pub destinations: Vec<QueueId>,
    pub forwarding: Option<Arc<Forwarding>>,
    pub checks_at_entry: bool,
    pub keeps_until_start_time: bool,
    pub retry_every: Duration,
    pub lifetime: Duration,
}

impl Default for Pipe {
    fn default() -> Self {
        Self {
            destinations: Vec::new(),
            forwarding: None,
            checks_at_entry: false,
            keeps_until_start_time: false,
            retry_every: Duration::from_secs(60),
            lifetime: Duration::from_secs(7 * 24 * 3600),
        }
    }
}

impl Queue {
    pub fn kind(&self) -> Kind {
        match &self.pipe {
            Some(Pipe { forwarding: Some(_), .. }) => Kind::Forwarding,
            Some(_) => Kind::Pipe,
            None if self.spread.is_some() => Kind::Cluster,
            None if self.network.is_some() => Kind::Network,
            None => Kind::Batch,
        }
    }

    pub fn forwarding(&self) -> Option<&Arc<Forwarding>> {
        self.pipe.as_ref()?.forwarding.as_ref()
    }

    pub fn check_access(&self, account: &Account) -> Result<(), Refusal> {
        let is_listed = self.allow.as_ref().is_none_or(|allow| allow.include(account)) && !self.deny.include(account);
        if is_listed || account.user == UserId::ROOT {
            return Ok(());
        }
        Err(Refusal::forbidden(format!("{} may not use queue {}", account.name, self.name)))
    }

    pub fn check_maximums(&self, asked: &Amounts) -> Result<(), Refusal> {
        for (measure, &most) in &self.max {
            let wanted = match asked.get(measure) {
                Some(0) if *measure == Measure::Time => "no time limit".into(),
                Some(&amount) if amount > most => measure.describe(amount),
                _ => continue,
            };
            let (name, allowed, advice) = (&self.name, measure.describe(most), measure.advice(most));
            let message = format!("the job asks for {wanted}, and queue {name} allows {allowed}; {advice}");
            return Err(Refusal::invalid(message));
        }
        Ok(())
    }

    /// The terms that a job has here: what it asked for, and the defaults for the rest.
    pub fn terms(&self, settings: &Settings, asked: &Amounts) -> Settings {
        let mut amounts = self.default.clone();
        amounts.extend(asked.clone());
        let amount = |measure| amounts.get(&measure).copied();
        let resources = amounts.iter().filter_map(|(measure, &count)| match measure {
            Measure::Resource(name) if count > 0 => Some((name.clone(), count as u32)),
            _ => None,
        });
        let extras = settings.demand.extras();
        let extras = Extras {
            memory_bytes: amount(Measure::Memory).unwrap_or(0),
            gpu_thousandths: amount(Measure::Gpus).unwrap_or(0) as u32,
            resources: resources.collect(),
            pin: extras.pin || self.pin,
            ..extras.clone()
        };
        let time = amount(Measure::Time).or(self.max.get(&Measure::Time).copied());
        Settings {
            demand: Demand::new(amount(Measure::Cpus).unwrap_or(1) as u32, extras),
            time_limit: time.filter(|millis| *millis > 0).map(Duration::from_millis),
            ..settings.clone()
        }
    }

    /// The limits that hold for a job which asked for these.
    pub fn limits(&self, asked: &Limits) -> Limits {
        let own = self.max.iter().chain(&self.default).filter_map(|(measure, amount)| match measure {
            Measure::Limit(limit) => Some((*limit, *amount)),
            _ => None,
        });
        own.chain(asked.clone()).collect()
    }

    /// A job that books no memory is still held to the maximum. Where the queue has a default, every job
    /// is held to what it books.
    pub fn memory_limit(&self, demand: &Demand, spec: &Spec) -> Option<u64> {
        let (booked, most) = (demand.extras().memory_bytes, self.max.get(&Measure::Memory).copied());
        match spec.particulars().memory_limit {
            None if booked > 0 => Some(booked),
            None => most,
            Some(own) => {
                let held_to = self.default.contains_key(&Measure::Memory).then_some(booked);
                [Some(own), held_to, most].into_iter().flatten().filter(|bytes| *bytes > 0).min()
            }
        }
    }
}
