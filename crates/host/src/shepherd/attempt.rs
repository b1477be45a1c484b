//! One attempt: its queue's prologue, the job's program and the epilogue, one after another.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use qyard_model::shepherd::{AttemptId, Steering};
use qyard_model::{Outcome, Reason, Run, Signalling, StartFailure, StartStep, State, Time};

use super::meter::Meter;
use super::plan::Course;
use super::program::c_string;
use super::spool::Spool;
use super::step::Step;

use crate::cgroup::Confinement;

/// An attempt that ends sooner is only ever reported as ended.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(10);
const MEASURE_OUTPUT_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Prologue,
    Job,
    /// With the attempt's result, which stands whatever the epilogue does.
    Epilogue(Outcome, Run),
}

pub(super) struct Attempt {
    pub(super) id: AttemptId,
    pub(super) started_at: Time,
    pub(super) announced: bool,
    began: Instant,
    /// What has yet to start.
    course: Course,
    stage: Stage,
    pub(super) step: Step,
    steering: Steering,
}

impl Attempt {
    pub(super) fn start(mut course: Course, started_at: Time) -> io::Result<Self> {
        let (id, began, time_limit) = (course.id, Instant::now(), course.time_limit);
        let (stage, step) = match course.prologue.take() {
            Some(plan) => (Stage::Prologue, Step::start(plan, Meter::idle(), Some(course.hook_limit))?),
            None => (Stage::Job, start_job(&mut course, time_limit)?),
        };
        let steering = Steering { id, suspended: false, cancelled: false, time_limit };
        Ok(Self { id, started_at, announced: false, began, course, stage, step, steering })
    }

    pub(super) fn is_due_for_announcing(&self) -> bool {
        !self.announced && self.began.elapsed() >= ANNOUNCE_AFTER
    }

    /// When `keep_time` or announcing is next due.
    pub(super) fn deadline(&self) -> Instant {
        let announce_at = (!self.announced).then(|| self.began + ANNOUNCE_AFTER);
        let measure_at = self.course.output_limit.map(|_| Instant::now() + MEASURE_OUTPUT_EVERY);
        announce_at.into_iter().chain(measure_at).fold(self.step.deadline(), Instant::min)
    }

    pub(super) fn keep_time(&mut self, spool: &Spool) {
        if self.stage == Stage::Job
            && self.announced
            && self.course.output_limit.is_some_and(|most| spool.bytes() > most)
        {
            self.step.end_for(Reason::OutputLimit);
        }
        self.step.keep_time();
    }

    /// A hook is not the job's to suspend, and an epilogue runs even after a cancel.
    pub(super) fn steer(&mut self, steering: Steering) {
        self.steering = steering;
        match self.stage {
            Stage::Job => self.step.steer(steering),
            Stage::Prologue if steering.cancelled => self.step.end_for(Reason::Cancelled),
            Stage::Prologue | Stage::Epilogue(..) => {}
        }
    }

    pub(super) fn signal(&self, signalling: Signalling) {
        if self.stage == Stage::Job {
            self.step.signal(signalling);
        }
    }

    pub(super) fn cancel(&mut self) {
        self.steer(Steering { cancelled: true, ..self.steering });
    }

    /// Collects the processes that have ended and starts what follows. Gives the result once nothing does.
    pub(super) fn reap(&mut self) -> Option<(Outcome, Run)> {
        let (outcome, run) = self.step.reap()?;
        let result = match self.stage {
            Stage::Job => (outcome, run),
            Stage::Prologue => self.after_prologue(outcome, run)?,
            Stage::Epilogue(job_outcome, job_run) => {
                self.complain("epilogue", outcome, run);
                return Some((job_outcome, job_run));
            }
        };
        let Some(mut plan) = self.course.epilogue.take() else { return Some(result) };
        plan.more_environment.extend(result.0.variables().into_iter().map(c_string));
        match Step::start(plan, Meter::idle(), Some(self.course.hook_limit)) {
            Ok(step) => (self.step, self.stage) = (step, Stage::Epilogue(result.0, result.1)),
            Err(error) => {
                let (outcome, run) = not_started(&error);
                self.complain("epilogue", outcome, run);
                return Some(result);
            }
        }
        None
    }

    /// `None` if the job's program is now running.
    fn after_prologue(&mut self, outcome: Outcome, run: Run) -> Option<(Outcome, Run)> {
        if self.steering.cancelled {
            return Some((Outcome::without_exit(Reason::Cancelled), Run::default()));
        }
        self.complain("prologue", outcome, run);
        if outcome.state() != State::Succeeded {
            return Some((Outcome::without_exit(Reason::PrologueFailed), Run::default()));
        }
        match start_job(&mut self.course, self.steering.time_limit) {
            Ok(step) => (self.step, self.stage) = (step, Stage::Job),
            Err(error) => return Some(not_started(&error)),
        }
        self.step.steer(self.steering);
        None
    }

    fn complain(&self, hook: &str, outcome: Outcome, run: Run) {
        if outcome.state() != State::Succeeded {
            let cause = run.start_failure.map(|failure| io::Error::from_raw_os_error(failure.errno).to_string());
            let cause = cause.unwrap_or_else(|| crate::describe_outcome(outcome));
            let _ = writeln!(io::stderr(), "qyard: the {hook} of job {} failed: {cause}", self.id.job);
        }
    }

    /// Its groups, for the next attempt to use.
    pub(super) fn finish(self) -> Option<Confinement> {
        // Making groups is a noticeable part only of a near-instant task.
        (self.stage == Stage::Job && !self.announced).then_some(self.step.meter.confinement)
    }
}

fn start_job(course: &mut Course, time_limit: Option<Duration>) -> io::Result<Step> {
    let (plan, meter) = course.job.take().expect("a job's program starts once");
    Step::start(plan, meter, time_limit)
}

fn not_started(error: &io::Error) -> (Outcome, Run) {
    let start_failure =
        Some(StartFailure { step: StartStep::Process, errno: error.raw_os_error().unwrap_or(libc::EAGAIN) });
    (Outcome::without_exit(Reason::StartFailed), Run { start_failure, ..Run::default() })
}
