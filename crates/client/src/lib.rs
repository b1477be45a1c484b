//! A blocking client for qyard's API.
//!
//! It has no runtime and starts no thread, since a command's start-up is most of a submission.

mod http;

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use qyard_model::api::{
    ClusterChange, Control, ControlResult, HOST_HEADER, HostChange, HostRow, Invitation, Invite, JobDetail, Listing,
    Membership, OutputQuery, Progress, Prune, Pruned, QUEUE_HEADER, QueueRow, Reconfiguration, Reconfigured, Record,
    RecordQuery, Selection, Status, StepRow, Submission, Submitted, TaskQuery, TaskRow, Why,
};
use qyard_model::config::{Document, Edit, Section};
use qyard_model::{Bytes, HostName, Refusal, RefusalKind, Target, check_label};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use http::Body;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The request may or may not have been carried out.
    #[error("lost the connection to the daemon: {0}")]
    Lost(io::Error),
    #[error("cannot understand the daemon: {0}; if qyard was upgraded, run `qyard daemon stop`")]
    Garbled(String),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Lost(error)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Garbled(error.to_string())
    }
}

/// One connection. After an error other than a refusal, or an answer that was not read to its
/// end, make a new one.
pub struct Client {
    stream: BufReader<UnixStream>,
    host: Option<HostName>,
}

/// What in a request tells which host it is for.
#[derive(Clone, Copy, Default)]
struct Address<'a> {
    host: Option<HostName>,
    queue: Option<&'a str>,
}

impl<'a> Address<'a> {
    fn of_job(id: Target) -> Self {
        Self { host: id.host, queue: None }
    }

    /// The ids of one request are of one home.
    fn of_jobs(jobs: &'a Selection) -> Self {
        jobs.ids.first().map_or(Self { host: None, queue: jobs.queue.as_deref() }, |id| Self::of_job(*id))
    }
}

/// An answer as the daemon sent it, for showing as it is or parsing without copies.
pub struct Json(pub Vec<u8>);

impl Json {
    pub fn job(&self) -> Result<JobDetail<'_>> {
        Ok(serde_json::from_slice(&self.0)?)
    }
}

/// An answer of one JSON value to a line.
pub struct Lines<'a> {
    body: BufReader<Body<'a>>,
    line: String,
}

impl Lines<'_> {
    pub fn next_line(&mut self) -> Result<Option<&str>> {
        self.line.clear();
        Ok((self.body.read_line(&mut self.line)? > 0).then(|| self.line.trim_end()))
    }
}

impl Client {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream: BufReader::new(stream), host: None }
    }

    /// The daemon passes all requests on to that host, but for those whose ids name another.
    pub fn for_host(self, host: Option<HostName>) -> Self {
        Self { host, ..self }
    }

    /// An answer that stalls for longer fails as `Error::Lost`.
    pub fn set_patience(&self, patience: Duration) -> Result<()> {
        Ok(self.stream.get_ref().set_read_timeout(Some(patience))?)
    }

    /// Safe to repeat if the submission has a key.
    pub fn submit(&mut self, submission: &Submission) -> Result<Target> {
        let to = Address { host: None, queue: submission.queue.as_deref() };
        Ok(parse::<Submitted>(self.post(to, "/v1/jobs", submission)?)?.id)
    }

    pub fn job(&mut self, id: Target) -> Result<Json> {
        whole(self.get(Address::of_job(id), &format!("/v1/jobs/{id}"), &())?).map(Json)
    }

    pub fn why(&mut self, id: Target) -> Result<Why> {
        parse(self.get(Address::of_job(id), &format!("/v1/jobs/{id}/why"), &())?)
    }

    pub fn tasks(&mut self, id: Target, query: TaskQuery) -> Result<Vec<TaskRow>> {
        parse(self.get(Address::of_job(id), &format!("/v1/jobs/{id}/tasks"), &query)?)
    }

    pub fn output(&mut self, id: Target, query: OutputQuery) -> Result<Body<'_>> {
        self.get(Address::of_job(id), &format!("/v1/jobs/{id}/output"), &query)
    }

    /// Each line is a `JobRow`.
    pub fn list(&mut self, listing: &Listing) -> Result<Lines<'_>> {
        self.lines(Address::of_jobs(&listing.jobs), "/v1/list", listing)
    }

    /// In order of job, and within an array of task.
    pub fn records(&mut self, query: &RecordQuery, mut visit: impl FnMut(Record)) -> Result<()> {
        let mut lines = self.lines(Address::of_jobs(&query.jobs), "/v1/records", query)?;
        while let Some(line) = lines.next_line()? {
            visit(serde_json::from_str(line)?);
        }
        Ok(())
    }

    pub fn script(&mut self, id: Target) -> Result<Bytes> {
        parse(self.get(Address::of_job(id), &format!("/v1/jobs/{id}/script"), &())?)
    }

    /// Safe to repeat.
    pub fn record_step(&mut self, id: Target, step: &StepRow) -> Result<()> {
        parse(self.post(Address::of_job(id), &format!("/v1/jobs/{id}/steps"), step)?)
    }

    pub fn control(&mut self, control: &Control) -> Result<ControlResult> {
        parse(self.post(Address::of_jobs(&control.jobs), "/v1/control", control)?)
    }

    pub fn prune(&mut self, prune: &Prune) -> Result<Pruned> {
        parse(self.post(Address::of_jobs(&prune.jobs), "/v1/prune", prune)?)
    }

    /// Returns when all the jobs have ended.
    pub fn wait(&mut self, jobs: &Selection, mut on_progress: impl FnMut(&Progress)) -> Result<Progress> {
        let (mut lines, mut last) = (self.lines(Address::of_jobs(jobs), "/v1/wait", jobs)?, Progress::default());
        while let Some(line) = lines.next_line()? {
            last = serde_json::from_str(line)?;
            if !last.done {
                on_progress(&last);
            }
        }
        if last.done { Ok(last) } else { Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()) }
    }

    pub fn config(&mut self) -> Result<Document> {
        parse(self.get(Address::default(), "/v1/config", &())?)
    }

    pub fn reconfigure(&mut self, change: &Reconfiguration) -> Result<Reconfigured> {
        let queue = match change.edits.first() {
            Some((Section::Queue(name), edit)) if *edit != Edit::Create => Some(name.as_str()),
            _ => None,
        };
        parse(self.post(Address { host: None, queue }, "/v1/config", change)?)
    }

    pub fn queues(&mut self) -> Result<Vec<QueueRow>> {
        parse(self.get(Address::default(), "/v1/queues", &())?)
    }

    /// Gives this host's part in a cluster afterwards.
    pub fn change_cluster(&mut self, change: &ClusterChange) -> Result<Option<Membership>> {
        parse(self.post(Address::default(), "/v1/cluster", change)?)
    }

    pub fn invite(&mut self, invite: &Invite) -> Result<Invitation> {
        parse(self.post(Address::default(), "/v1/invitations", invite)?)
    }

    pub fn hosts(&mut self) -> Result<Vec<HostRow>> {
        parse(self.get(Address::default(), "/v1/hosts", &())?)
    }

    pub fn change_hosts(&mut self, change: &HostChange) -> Result<()> {
        parse(self.post(Address::default(), "/v1/hosts", change)?)
    }

    pub fn status(&mut self) -> Result<Status> {
        parse(self.get(Address::default(), "/v1/daemon", &())?)
    }

    /// The daemon may still be running when this returns.
    pub fn stop(&mut self) -> Result<Status> {
        parse(self.post(Address::default(), "/v1/daemon/stop", &())?)
    }

    fn lines(&mut self, to: Address, path: &str, body: &impl Serialize) -> Result<Lines<'_>> {
        Ok(Lines { body: BufReader::with_capacity(64 << 10, self.post(to, path, body)?), line: String::new() })
    }

    fn get(&mut self, to: Address, path: &str, query: &impl Serialize) -> Result<Body<'_>> {
        let query = serde_urlencoded::to_string(query).map_err(|error| Error::Garbled(error.to_string()))?;
        self.exchange(to, ("GET", &format!("{path}?{query}")), &[])
    }

    fn post(&mut self, to: Address, path: &str, body: &impl Serialize) -> Result<Body<'_>> {
        let body = serde_json::to_vec(body)?;
        qyard_model::limits::check_size("the request", body.len(), qyard_model::limits::REQUEST_BYTES)?;
        self.exchange(to, ("POST", path), &body)
    }

    fn exchange(&mut self, to: Address, request: (&str, &str), body: &[u8]) -> Result<Body<'_>> {
        let headers = match (to.host.or(self.host), to.queue.and_then(|queue| check_label(queue).ok())) {
            (Some(host), _) => format!("{HOST_HEADER}: {host}\r\n"),
            (None, Some(queue)) => format!("{QUEUE_HEADER}: {queue}\r\n"),
            (None, None) => String::new(),
        };
        match http::exchange(&mut self.stream, request, &headers, body)? {
            (200..300, body) => Ok(body),
            (_, body) => {
                let mut refusal: Refusal = parse(body)?;
                if refusal.message.contains("cannot read the request: unknown") {
                    refusal.message += "; if qyard was upgraded, `qyard daemon stop` lets the new daemon start";
                }
                Err(if refusal.kind == RefusalKind::Interrupted {
                    Error::Lost(io::Error::other(refusal))
                } else {
                    refusal.into()
                })
            }
        }
    }
}

fn whole(mut body: Body) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    body.read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn parse<T: DeserializeOwned>(body: Body) -> Result<T> {
    Ok(serde_json::from_slice(&whole(body)?)?)
}
