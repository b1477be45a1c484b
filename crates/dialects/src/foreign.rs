//! Another system's directives, in a script that is given to `qyard submit`.

use anyhow::{Context, Result};
use qyard_frontend::{Session, say, surroundings};
use qyard_host::Home;
use qyard_model::Bytes;
use qyard_model::api::Submission;

use crate::options::Given;
use crate::script::Directives;
use crate::{grid_engine, pbs, slurm};

pub(crate) struct System {
    pub(crate) name: &'static str,
    pub(crate) directives: Directives<'static>,
    /// The keys of the options that say how to submit, and not what.
    pub(crate) only_for_its_command: &'static [&'static str],
    /// What the options ask for, and no defaults of that system's. The flag says that the job is an array anyway.
    pub(crate) wishes: fn(&Given, &mut Session, bool) -> Result<Submission>,
    /// From the submitter's, for the job as it is in the end.
    pub(crate) environment: fn(&Given, Vec<Bytes>, &Submission) -> Result<Vec<Bytes>>,
}

const SYSTEMS: [&System; 3] = [&slurm::SYSTEM, &grid_engine::SYSTEM, &pbs::SYSTEM];

pub struct Foreign {
    system: &'static System,
    given: Given,
    script_name: String,
}

impl Foreign {
    /// Of the system that is named, or else of the one whose directives come first.
    pub fn read(script: &[u8], name: &str, named: Option<&str>) -> Result<Option<Self>> {
        let wanted = SYSTEMS.into_iter().filter(|system| named.is_none_or(|named| named == system.name));
        let mut found: Vec<_> =
            wanted.filter_map(|system| Some((system.directives.first_line(script)?, system))).collect();
        found.sort_by_key(|(line, _)| *line);
        let Some(&(_, system)) = found.first() else { return Ok(None) };
        if let Some((line, other)) = found.get(1) {
            let (own, other) = (system.name, other.name);
            say(format_args!(
                "{name}, line {line}: only the directives of {own} are read; --directives {other} reads these"
            ));
        }
        if let Some(line) = system.directives.late_line(script) {
            say(format_args!("{name}, line {line}: this directive is ignored, as it comes after the first command"));
        }
        let given = system.directives.read(script).map_err(|error| anyhow::anyhow!("{name}, {error:#}"))?;
        if let Some((key, _)) =
            given.items().find(|(key, value)| system.only_for_its_command.contains(key) && !value.starts_with(b"n"))
        {
            anyhow::bail!(
                "{name}: the directive {key} works only with that system's own command; see `qyard links --help`"
            );
        }
        Ok(Some(Self { system, given, script_name: name.into() }))
    }

    /// The one that `-S` names, in place of the `#!` line.
    pub fn shell(&self) -> Option<Bytes> {
        self.given.get("S").map(crate::submission::path_for_any_host)
    }

    pub fn wishes(&self, session: &mut Session, is_array: bool) -> Result<Submission> {
        (self.system.wishes)(&self.given, session, is_array).with_context(|| self.script_name.clone())
    }

    pub fn environment(&self, home: &Home, job: &Submission) -> Result<Vec<Bytes>> {
        (self.system.environment)(&self.given, surroundings::environment(home), job)
    }
}
