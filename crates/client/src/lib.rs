//! A blocking client for qyard's API.
//!
//! It has no runtime and starts no thread, since a command's start-up is most of a submission.

mod http;

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use qyard_model::api::{
    Control, ControlResult, JobDetail, Listing, OutputQuery, Progress, Prune, Pruned, QueueRow, Reconfiguration,
    Reconfigured, Selection, Status, Submission, Submitted, TaskQuery, TaskRow, Why,
};
use qyard_model::config::Document;
use qyard_model::{JobId, Refusal, Target};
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
        Self { stream: BufReader::new(stream) }
    }

    /// An answer that stalls for longer fails as `Error::Lost`.
    pub fn set_patience(&self, patience: Duration) -> Result<()> {
        Ok(self.stream.get_ref().set_read_timeout(Some(patience))?)
    }

    /// Safe to repeat if the submission has a key.
    pub fn submit(&mut self, submission: &Submission) -> Result<JobId> {
        Ok(parse::<Submitted>(self.post("/v1/jobs", submission)?)?.id)
    }

    pub fn job(&mut self, id: Target) -> Result<Json> {
        whole(self.get(&format!("/v1/jobs/{id}"), &())?).map(Json)
    }

    pub fn why(&mut self, id: Target) -> Result<Why> {
        parse(self.get(&format!("/v1/jobs/{id}/why"), &())?)
    }

    pub fn tasks(&mut self, id: Target, query: TaskQuery) -> Result<Vec<TaskRow>> {
        parse(self.get(&format!("/v1/jobs/{id}/tasks"), &query)?)
    }

    pub fn output(&mut self, id: Target, query: OutputQuery) -> Result<Body<'_>> {
        self.get(&format!("/v1/jobs/{id}/output"), &query)
    }

    /// Each line is a `JobRow`.
    pub fn list(&mut self, listing: &Listing) -> Result<Lines<'_>> {
        self.lines("/v1/list", listing)
    }

    pub fn control(&mut self, control: &Control) -> Result<ControlResult> {
        parse(self.post("/v1/control", control)?)
    }

    pub fn prune(&mut self, prune: &Prune) -> Result<Pruned> {
        parse(self.post("/v1/prune", prune)?)
    }

    /// Returns when all the jobs have ended.
    pub fn wait(&mut self, jobs: &Selection, mut on_progress: impl FnMut(&Progress)) -> Result<Progress> {
        let (mut lines, mut last) = (self.lines("/v1/wait", jobs)?, Progress::default());
        while let Some(line) = lines.next_line()? {
            last = serde_json::from_str(line)?;
            if !last.done {
                on_progress(&last);
            }
        }
        if last.done { Ok(last) } else { Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()) }
    }

    pub fn config(&mut self) -> Result<Document> {
        parse(self.get("/v1/config", &())?)
    }

    pub fn reconfigure(&mut self, change: &Reconfiguration) -> Result<Reconfigured> {
        parse(self.post("/v1/config", change)?)
    }

    pub fn queues(&mut self) -> Result<Vec<QueueRow>> {
        parse(self.get("/v1/queues", &())?)
    }

    pub fn status(&mut self) -> Result<Status> {
        parse(self.get("/v1/daemon", &())?)
    }

    /// The daemon may still be running when this returns.
    pub fn stop(&mut self) -> Result<Status> {
        parse(self.post("/v1/daemon/stop", &())?)
    }

    fn lines(&mut self, path: &str, body: &impl Serialize) -> Result<Lines<'_>> {
        Ok(Lines { body: BufReader::with_capacity(64 << 10, self.post(path, body)?), line: String::new() })
    }

    fn get(&mut self, path: &str, query: &impl Serialize) -> Result<Body<'_>> {
        let query = serde_urlencoded::to_string(query).map_err(|error| Error::Garbled(error.to_string()))?;
        self.exchange("GET", &format!("{path}?{query}"), &[])
    }

    fn post(&mut self, path: &str, body: &impl Serialize) -> Result<Body<'_>> {
        let body = serde_json::to_vec(body)?;
        qyard_model::limits::check_size("the request", body.len(), qyard_model::limits::REQUEST_BYTES)?;
        self.exchange("POST", path, &body)
    }

    fn exchange(&mut self, method: &str, target: &str, body: &[u8]) -> Result<Body<'_>> {
        match http::exchange(&mut self.stream, method, target, body)? {
            (200..300, body) => Ok(body),
            (_, body) => {
                let mut refusal: Refusal = parse(body)?;
                if refusal.message.contains("cannot read the request: unknown") {
                    refusal.message += "; if qyard was upgraded, `qyard daemon stop` lets the new daemon start";
                }
                Err(refusal.into())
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
