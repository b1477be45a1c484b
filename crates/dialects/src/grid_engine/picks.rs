//! The jobs that `12`, `12.3-5`, a name, a pattern or `-u` stand for.

use std::collections::HashMap;

use anyhow::{Result, anyhow};
use qyard_frontend::Session;
use qyard_model::api::{Record, RecordQuery, Selection};
use qyard_model::{Indices, Stride, Target, limits};

use super::job::task_range;
use crate::options::Given;
use crate::records::{self, RecordExt};
use crate::submission::bounds;
use crate::values::split_list;

pub(super) struct Pick {
    pub(super) word: String,
    /// `None` for a name.
    id: Option<Target>,
    indices: Option<Indices>,
    pub(super) records: Vec<Record>,
}

impl Pick {
    pub(super) fn new(word: &str, tasks: Option<&str>) -> Result<Self> {
        let is_id = word.starts_with(|c: char| c.is_ascii_digit());
        let own = word.split_once('.').filter(|(_, tasks)| is_id && task_range(tasks).is_some());
        let (id, tasks) = own.map_or((word, tasks), |(id, tasks)| (id, Some(tasks)));
        let id = is_id
            .then(|| id.parse().ok().filter(|_| !id.contains('-')).ok_or_else(|| anyhow!("{word} is no job's id")));
        let indices = tasks.map(|text| task_range(text).ok_or_else(|| anyhow!("{text} is no range of tasks")));
        Ok(Self { word: word.into(), id: id.transpose()?, indices: indices.transpose()?, records: Vec::new() })
    }

    pub(super) fn is_by_id(&self) -> bool {
        self.id.is_some()
    }

    pub(super) fn is_of_tasks(&self) -> bool {
        self.indices.is_some()
    }

    /// Of some of its records: those tasks, or their jobs whole.
    pub(super) fn targets<'a>(&self, records: impl IntoIterator<Item = &'a Record>) -> Vec<Target> {
        let of = |record: &Record| if self.is_of_tasks() { record.targets() } else { vec![record.id] };
        let mut ids: Vec<_> = records.into_iter().flat_map(of).collect();
        ids.dedup();
        ids
    }

    pub(super) fn jobs(&self) -> impl Iterator<Item = &[Record]> {
        self.records.chunk_by(|a, b| a.id == b.id)
    }

    pub(super) fn complaint(&self, given: &Given) -> String {
        let users = given.text("u").unwrap_or_else(crate::submission::user_name);
        match self.word.as_str() {
            word if self.is_by_id() => {
                format!("denied: job \"{}\" does not exist\n", word.split('.').next().unwrap_or(word))
            }
            "*" => format!("There is no job registered for the following users: {users}\n"),
            word => format!("The job {word} of user(s) {users} does not exist\n"),
        }
    }
}

/// Of `-u`, where `$user` is the caller.
pub(super) fn users(given: &Given) -> Vec<String> {
    given
        .list("u")
        .into_iter()
        .map(|user| if user == "$user" { crate::submission::user_name() } else { user })
        .collect()
}

/// From the operands, or all the jobs of `-u`.
pub(super) fn from_operands(given: &Given) -> Result<Vec<Pick>> {
    given.refuse_empty(&["u", "t"])?;
    let (words, ranges) =
        (given.operands.iter().map(ToString::to_string).collect::<Vec<_>>().join(","), given.list("t"));
    let words: Vec<_> = split_list(if words.is_empty() && given.has("u") { "*" } else { &words }).collect();
    anyhow::ensure!(
        ranges.is_empty() || ranges.len() + words.len() == 2,
        "-t goes with one job; for several, write ID.RANGE"
    );
    words.into_iter().map(|word| Pick::new(word, ranges.first().map(String::as_str))).collect()
}

/// Names mean the jobs of `users`, or without any the caller's. One request serves all the ids.
pub(super) fn look_up(
    session: &mut Session,
    mut picks: Vec<Pick>,
    users: &[String],
    query: RecordQuery,
) -> Result<Vec<Pick>> {
    let mut fetch = |jobs| records::fetch(session, RecordQuery { jobs, ..query.clone() });
    let whole: Vec<_> = picks.iter().filter_map(|pick| pick.id).collect();
    let found = if whole.is_empty() { Vec::new() } else { fetch(records::of_ids(whole))? };
    let by_id: HashMap<_, _> =
        found.chunk_by(|a, b| a.id == b.id).map(|records| (records[0].id.to_string(), records)).collect();
    for pick in &mut picks {
        if let Some(id) = pick.id {
            pick.records = by_id.get(&id.to_string()).copied().unwrap_or_default().into();
        } else {
            for user in users.iter().cloned().map(Some).chain(users.is_empty().then_some(None)) {
                pick.records.extend(fetch(Selection {
                    all: true,
                    user,
                    name: Some(pick.word.as_str().into()),
                    ..Selection::default()
                })?);
            }
        }
        pick.records.retain(|record| {
            users.is_empty()
                || users.iter().any(|user| ["*", &record.user, &record.uid.0.to_string()].contains(&user.as_str()))
        });
        if let Some(indices) = &pick.indices {
            let (first, last, step) = bounds(indices);
            let of_job = |records: &[Record]| {
                // Where the job's own tasks are as far apart, the bounds say it all.
                let is_aligned = |stride: &Stride| {
                    stride.first % step == first % step
                        && (stride.step.is_multiple_of(step) || stride.first == stride.last)
                };
                match records.iter().flat_map(Record::strides).all(is_aligned) {
                    true => vec![Target { indices: Some((first, last)), ..records[0].id }],
                    false => records::ids_of_tasks(records[0].id, indices),
                }
            };
            let ids: Vec<_> = pick.jobs().flat_map(of_job).take(limits::IDS + 1).collect();
            pick.records = if ids.is_empty() { Vec::new() } else { fetch(records::of_ids(ids))? };
        }
    }
    Ok(picks)
}
