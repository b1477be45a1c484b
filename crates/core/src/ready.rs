//! The jobs that wait for nothing but their turn, indexed by what blocks them.
//!
//! Jobs of one shape form a group: if its first cannot start then none can, time limits aside. A
//! pass looks only at the groups that are awake. One that it finds blocked is parked at the gate
//! that blocked it, and costs nothing more until that gate is opened. Opening wakes only the first
//! few of each line. Each of those wakes the next when it moves on, unless it comes straight back.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use qyard_model::ledger::Job;
use qyard_model::{Demand, HostId, JobId, QueueId, UserId};

use crate::caps::{Party, Tab};
use crate::lineup::{Age, Line, Lineup, Rank, Seniority, Turn};
use crate::pool::Shortage;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    pub(crate) party: Party,
    pub(crate) demand: Demand,
    /// The hosts that have turned its jobs down.
    pub(crate) avoided: Option<Arc<[HostId]>>,
}

impl Shape {
    pub(crate) fn of(job: &Job) -> Self {
        Self { party: Party::of(job), demand: job.settings.demand.clone(), avoided: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Gate {
    Queue(QueueId),
    User(UserId),
    Cap(Tab),
    Short(Shortage),
    /// It fits, but would delay a job that is ahead of it.
    Reserved,
}

impl Gate {
    /// As against a rule of the configuration.
    pub(crate) fn is_of_host(&self) -> bool {
        matches!(self, Self::Short(_) | Self::Reserved)
    }
}

#[derive(Clone, PartialEq)]
enum Standing {
    Awake,
    /// Turned down in the pass that is under way, after which it is parked at the gate, if there is one.
    Passed(Option<Gate>),
    Parked(Gate),
}

struct Group {
    line: Line,
    jobs: BTreeSet<Turn>,
    standing: Standing,
    /// The job that stands for it in the lineup or at its gate: its first, until it is passed.
    front: Option<Turn>,
    /// The gate that it was woken from, at which it has yet to wake the next.
    came_from: Option<Gate>,
    /// Its entries in `Ready::claims`.
    claims: Vec<(Tab, Seniority)>,
}

#[derive(Default)]
pub(crate) struct Ready {
    groups: BTreeMap<Shape, Group>,
    lineup: Lineup,
    parked: BTreeMap<Gate, BTreeMap<Rank, Shape>>,
    /// Jobs that one cap has sent on to another. They keep their claim on the first, or the two
    /// might never have room at once.
    claims: BTreeSet<(Tab, Seniority)>,
    passed: Vec<Shape>,
    to_open: BTreeSet<Gate>,
}

/// The first `count` of each line.
fn fronts(parked: &BTreeMap<Rank, Shape>, count: usize) -> impl Iterator<Item = (&Rank, &Shape)> {
    let next_line = |rank: &&Rank| parked.range((Excluded(*Rank::all_of(rank.line).end()), Unbounded)).next();
    std::iter::successors(parked.keys().next(), move |rank| next_line(rank).map(|(next, _)| next))
        .flat_map(move |first| parked.range(Rank::all_of(first.line)).take(count))
}

impl Ready {
    pub(crate) fn set(&mut self, shape: &Shape, Rank { line, turn }: Rank, is_ready: bool) {
        let new = || Group {
            line,
            jobs: BTreeSet::new(),
            standing: Standing::Awake,
            front: None,
            came_from: None,
            claims: Vec::new(),
        };
        let group = self.groups.entry(shape.clone()).or_insert_with(new);
        if is_ready {
            group.jobs.insert(turn)
        } else {
            group.jobs.remove(&turn)
        };
        let has_lost_front = !is_ready && group.front == Some(turn);
        if !is_ready && group.claims.iter().any(|(_, (_, job))| *job == turn.1) {
            self.drop_claims(shape);
        }
        let group = &self.groups[shape];
        if let Standing::Passed(_) = group.standing {
            if has_lost_front {
                let (standing, next) = (group.standing.clone(), group.jobs.range(turn..).next().copied());
                self.place(shape, standing, next);
            }
        } else if has_lost_front {
            self.wake(shape);
            // Others may have been kept back for the sake of the job that has gone.
            let gate = self.move_on(shape, None);
            self.to_open.extend(gate.into_iter().chain([Gate::Reserved]));
            self.drop_if_empty(shape);
        } else if is_ready {
            self.wake(shape);
        }
    }

    /// The only code that moves a group between the lineup and the gates.
    fn place(&mut self, shape: &Shape, standing: Standing, front: Option<Turn>) {
        let group = self.groups.get_mut(shape).expect("the group exists");
        let rank = |turn| Rank { line: group.line, turn };
        match (&group.standing, group.front.map(rank)) {
            (Standing::Parked(gate), Some(old)) => {
                let parked = self.parked.get_mut(gate).expect("a parked group is at its gate");
                parked.remove(&old);
                if parked.is_empty() {
                    self.parked.remove(gate);
                }
                group.came_from = Some(gate.clone());
            }
            (_, Some(old)) => self.lineup.set(old, false),
            (_, None) => {}
        }
        match (&standing, front.map(rank)) {
            (Standing::Parked(gate), Some(new)) => {
                drop(self.parked.entry(gate.clone()).or_default().insert(new, shape.clone()))
            }
            (_, Some(new)) => self.lineup.set(new, true),
            (_, None) => {}
        }
        (group.standing, group.front) = (standing, front);
    }

    fn wake(&mut self, shape: &Shape) {
        self.place(shape, Standing::Awake, self.groups[shape].jobs.first().copied());
    }

    fn drop_if_empty(&mut self, shape: &Shape) {
        if self.groups[shape].jobs.is_empty() {
            self.groups.remove(shape);
        }
    }

    /// Unless the group goes back to the gate that it came from, wakes the next of its line there,
    /// and the first of all, which may have been kept back for its sake.
    fn move_on(&mut self, shape: &Shape, to: Option<&Gate>) -> Option<Gate> {
        let group = self.groups.get_mut(shape)?;
        let gate = group.came_from.take().filter(|gate| Some(gate) != to)?;
        let line = group.line;
        if let (Gate::Cap(tab), Some(Gate::Cap(_)), Some(turn)) = (&gate, to, group.jobs.first()) {
            let claim = (*tab, Rank { line, turn: *turn }.seniority());
            group.claims.extend(self.claims.insert(claim).then_some(claim));
        }
        if let Some(parked) = self.parked.get(&gate) {
            let next = parked.range(Rank::all_of(line)).next().map(|(_, next)| next);
            let woken: Vec<_> =
                next.into_iter().chain(self.first_at(&gate).map(|first| &parked[&first])).cloned().collect();
            woken.iter().for_each(|shape| self.wake(shape));
        }
        Some(gate)
    }

    /// For when its first job has started a task, or has gone.
    pub(crate) fn drop_claims(&mut self, shape: &Shape) {
        for claim in self.groups.get_mut(shape).into_iter().flat_map(|group| group.claims.drain(..)) {
            self.claims.remove(&claim);
            self.to_open.insert(Gate::Cap(claim.0));
        }
    }

    /// The first job that waits at another cap, and will need this one again.
    pub(crate) fn first_back_for(&self, tab: Tab) -> Option<JobId> {
        let first = self.claims.range((tab, (Reverse(i32::MAX), Age::MIN))..).next();
        first.filter(|(own, _)| *own == tab).map(|(_, (_, age))| age.job())
    }

    /// Takes effect at the start of the next pass.
    pub(crate) fn open(&mut self, gate: Gate) {
        self.to_open.insert(gate);
    }

    /// For a cluster, where any change on any host may make room.
    pub(crate) fn open_to_hosts(&mut self) {
        self.to_open.extend(self.parked.keys().filter(|gate| gate.is_of_host()).cloned());
    }

    /// Wakes about `depth` groups at each gate that was opened, and at least the first of each line.
    pub(crate) fn begin_pass(&mut self, depth: usize) {
        for gate in std::mem::take(&mut self.to_open) {
            let Some(parked) = self.parked.get(&gate) else { continue };
            let each = (depth / fronts(parked, 1).take(depth).count()).max(1);
            let woken: Vec<_> = fronts(parked, each).map(|(_, shape)| shape.clone()).collect();
            woken.iter().for_each(|shape| self.wake(shape));
        }
    }

    pub(crate) fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// The next job to look at.
    pub(crate) fn first(&self) -> Option<JobId> {
        self.lineup.first()
    }

    pub(crate) fn is_passed(&self, shape: &Shape) -> bool {
        matches!(self.groups[shape].standing, Standing::Passed(_))
    }

    /// Turns the group's front down. Its next job is looked at too, if `try_next`. The group then
    /// goes to the gate that was given for its first job; with none, it is awake for the next pass.
    pub(crate) fn pass(&mut self, shape: &Shape, gate: Option<Gate>, try_next: bool) {
        let group = &self.groups[shape];
        let next = group.front.filter(|_| try_next).and_then(|at| group.jobs.range((Excluded(at), Unbounded)).next());
        match (&group.standing, gate.clone(), next.copied()) {
            (standing @ Standing::Passed(_), _, next) => self.place(shape, standing.clone(), next),
            (_, Some(gate), None) => self.place(shape, Standing::Parked(gate), group.front),
            (_, gate, next) => {
                self.place(shape, Standing::Passed(gate), next);
                self.passed.push(shape.clone());
            }
        }
        self.move_on(shape, gate.as_ref());
    }

    pub(crate) fn end_pass(&mut self) {
        for shape in std::mem::take(&mut self.passed) {
            let group = &self.groups[&shape];
            let standing = match &group.standing {
                Standing::Passed(Some(gate)) => Standing::Parked(gate.clone()),
                _ => Standing::Awake,
            };
            self.place(&shape, standing, group.jobs.first().copied());
            self.drop_if_empty(&shape);
        }
    }

    pub(crate) fn first_of(&self, shape: &Shape) -> Option<JobId> {
        self.groups.get(shape)?.jobs.first().map(|(_, age)| age.job())
    }

    pub(crate) fn first_at(&self, gate: &Gate) -> Option<Rank> {
        fronts(self.parked.get(gate)?, 1).map(|(rank, _)| *rank).min_by_key(|rank| rank.seniority())
    }

    /// The first job at each gate that is neither about to be opened, nor claimed from elsewhere.
    pub(crate) fn kept_out(&self) -> impl Iterator<Item = (&Gate, Rank)> {
        let is_claimed = |gate: &Gate| matches!(gate, Gate::Cap(tab) if self.first_back_for(*tab).is_some());
        let shut = self.parked.keys().filter(move |gate| !self.to_open.contains(gate) && !is_claimed(gate));
        shut.filter_map(|gate| Some((gate, self.first_at(gate)?)))
    }

    /// Every job, with the gate that it is parked at. It is for a person's question and not for a pass.
    pub(crate) fn all(&self) -> impl Iterator<Item = (Rank, Option<&Gate>)> {
        self.groups.values().flat_map(|group| {
            let gate = if let Standing::Parked(gate) = &group.standing { Some(gate) } else { None };
            group.jobs.iter().map(move |turn| (Rank { line: group.line, turn: *turn }, gate))
        })
    }
}
