//! Printing jobs' output. An array's comes task by task, in order.

use std::io::{self, Read, Write};

use anyhow::Result;
use qyard_client::Error;
use qyard_model::api::{OutputQuery, TaskQuery, TaskRow};
use qyard_model::{State, Stream, Target};

use crate::Session;

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Plain,
    /// A heading before each task.
    Headed,
    Json,
}

pub struct Printer<W> {
    id: Target,
    stream: Stream,
    layout: Layout,
    out: W,
    pub follow: bool,
    /// Also those that a retry had replaced before their task's turn came.
    pub has_every_attempt: bool,
    /// The stream goes to a file of the user's, whose size the daemon does not record.
    pub is_named: bool,
    /// All tasks append to one file, so each goes on where the one before left off.
    pub is_one_file: bool,
    offset: u64,
    pub printed: u64,
    pub has_unshown_errors: bool,
}

impl<W: Write> Printer<W> {
    pub fn new(id: Target, stream: Stream, layout: Layout, out: W) -> Self {
        Self {
            id,
            stream,
            layout,
            out,
            follow: false,
            has_every_attempt: false,
            is_named: false,
            is_one_file: false,
            offset: 0,
            printed: 0,
            has_unshown_errors: false,
        }
    }

    pub fn print(&mut self, session: &mut Session, state: Option<State>) -> Result<()> {
        let mut query = TaskQuery { state, ..TaskQuery::default() };
        let mut followed = None;
        'pages: loop {
            let page = session.ask(|client| client.tasks(self.id, query))?;
            for task in &page {
                let first = Target { indices: task.id.indices.map(|(first, _)| (first, first)), ..task.id };
                let is_followed = self.follow && !task.state.is_final();
                // Automatic retries may have come and gone while an earlier attempt was printed.
                let earliest = followed
                    .filter(|(id, _)| *id == first)
                    .map_or(if self.has_every_attempt { 1 } else { task.attempt }, |(_, attempt)| attempt + 1);
                for attempt in earliest..=task.attempt {
                    if is_followed || attempt < task.attempt || self.may_have_output(task) {
                        self.print_attempt(session, first, attempt)?;
                    }
                }
                if is_followed {
                    followed = Some((first, task.attempt));
                    query.from = first.indices.map(|(index, _)| index);
                    query.limit = Some(64);
                    continue 'pages;
                }
                self.has_unshown_errors |= self.stream == Stream::Stdout && task.stderr_bytes > Some(0);
            }
            let is_full = page.len() == query.limit.take().unwrap_or(TaskQuery::PAGE) as usize;
            query.from = page.last().filter(|_| is_full).and_then(TaskRow::next_index);
            if query.from.is_none() {
                return Ok(());
            }
        }
    }

    fn may_have_output(&self, task: &TaskRow) -> bool {
        let kept = if self.stream == Stream::Stdout { task.stdout_bytes } else { task.stderr_bytes };
        task.started_at.is_some() && (self.is_named || kept != Some(0))
    }

    pub fn print_attempt(&mut self, session: &mut Session, id: Target, attempt: u32) -> Result<()> {
        let is_same_file = self.is_one_file || (self.is_named && attempt > 1 && id.indices.is_none());
        self.offset = if is_same_file { self.offset } else { 0 };
        let (mut piece, mut is_first) = (Vec::new(), true);
        let mut buffer = [0; 64 << 10];
        session.ask(|client| {
            let query =
                OutputQuery { stream: self.stream, attempt: Some(attempt), offset: self.offset, follow: self.follow };
            let mut body = client.output(id, query)?;
            loop {
                let count = body.read(&mut buffer).map_err(Error::Lost)?;
                piece.extend(&buffer[..count]);
                self.offset += count as u64;
                // A piece of JSON text must not end within a character.
                let is_cut = |error: &std::str::Utf8Error| {
                    error.error_len().is_none() && count > 0 && self.layout == Layout::Json
                };
                let whole =
                    if self.layout == Layout::Json { str::from_utf8(&piece).err().filter(is_cut) } else { None };
                let whole = whole.map_or(piece.len(), |error| error.valid_up_to());
                if whole > 0 {
                    self.write(id, attempt, &piece[..whole], std::mem::take(&mut is_first))?;
                    piece.drain(..whole);
                }
                if count == 0 {
                    return anyhow::Ok(());
                }
            }
        })
    }

    fn write(&mut self, id: Target, attempt: u32, bytes: &[u8], is_first: bool) -> io::Result<()> {
        if self.layout == Layout::Headed && is_first && !self.is_one_file {
            writeln!(self.out, "{}==> {id} <==", if self.printed > 0 { "\n" } else { "" })?;
        }
        self.printed += bytes.len() as u64;
        if self.layout == Layout::Json {
            let text = qyard_model::Bytes::from(bytes);
            writeln!(
                self.out,
                "{}",
                serde_json::json!({ "id": id, "attempt": attempt, "stream": self.stream, "text": text })
            )?;
        } else {
            self.out.write_all(bytes)?;
        }
        self.out.flush()
    }
}
