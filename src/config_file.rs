//! The configuration as a TOML file.

use std::collections::BTreeMap;
use std::fmt::Write;

use qyard_model::config::{Document, Edit, Problem, Section, Table, is_list, items};
use qyard_model::printable;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// A file that has been read, and where in it everything stands.
#[derive(Default)]
pub(crate) struct ConfigFile {
    pub(crate) document: Document,
    /// What is wrong with its form, by line.
    pub(crate) mistakes: Vec<(usize, String)>,
    lines: BTreeMap<(Section, Option<String>), usize>,
    /// Where each line but the first begins.
    breaks: Vec<usize>,
}

impl ConfigFile {
    /// A file that is not TOML gives the line of its first mistake, and what that is.
    pub(crate) fn parse(text: &str) -> Result<Self, (usize, String)> {
        let mut file = Self { breaks: text.match_indices('\n').map(|(at, _)| at + 1).collect(), ..Self::default() };
        let root = DeTable::parse(text).map_err(|error| {
            let hint = if error.message().contains("quoted") { ", as in max.time = \"2h\"" } else { "" };
            (file.line_at(error.span().unwrap_or_default().start), format!("{}{hint}", error.message()))
        })?;
        for (key, value) in root.get_ref() {
            match (key.get_ref().to_ascii_lowercase().as_str(), value.get_ref()) {
                ("queues", DeValue::Table(queues)) => file.sections(queues, Section::Queue),
                ("complexes", DeValue::Table(complexes)) => file.sections(complexes, Section::Complex),
                ("queues" | "queue" | "complexes" | "complex", _) => {
                    file.mistake(key, "write [queues.NAME] above each queue, and [complexes.NAME] above each complex")
                }
                _ => file.setting(&Section::Site, key.get_ref(), value),
            }
        }
        Ok(file)
    }

    pub(crate) fn line_of(&self, problem: &Problem) -> Option<usize> {
        let line = |key| self.lines.get(&(problem.section.clone(), key)).copied();
        line(problem.key.clone()).or_else(|| line(None))
    }

    fn line_at(&self, offset: usize) -> usize {
        self.breaks.partition_point(|start| *start <= offset) + 1
    }

    fn mistake<T>(&mut self, at: &Spanned<T>, message: impl ToString) {
        self.mistakes.push((self.line_at(at.span().start), message.to_string()));
    }

    fn sections(&mut self, tables: &DeTable, section_named: fn(String) -> Section) {
        for (name, value) in tables {
            let section = section_named(name.get_ref().to_string());
            let DeValue::Table(table) = value.get_ref() else {
                self.mistake(name, "this setting needs a line such as [queues.NAME] above it");
                continue;
            };
            match self.document.edit(&section, &Edit::Create) {
                Ok(_) => drop(self.lines.insert((section.clone(), None), self.line_at(name.span().start))),
                Err(refusal) => self.mistake(name, refusal),
            }
            table.iter().for_each(|(key, value)| self.setting(&section, key.get_ref(), value));
        }
    }

    fn setting(&mut self, section: &Section, key: &str, value: &Spanned<DeValue>) {
        let text = match value.get_ref() {
            DeValue::Table(table) => {
                return table
                    .iter()
                    .for_each(|(rest, value)| self.setting(section, &format!("{key}.{}", rest.get_ref()), value));
            }
            DeValue::Array(array) => {
                array.iter().map(|item| scalar(item.get_ref())).collect::<Option<Vec<_>>>().map(|all| all.join(", "))
            }
            other => scalar(other),
        };
        let (shown, line) = (printable(key.as_bytes()), self.line_at(value.span().start));
        match text.map(|text| self.document.edit(section, &Edit::Set(key.into(), text))) {
            None => self.mistake(value, format!("{shown} takes text, a number, true or false, or a list of those")),
            Some(Err(refusal)) => self.mistake(value, refusal),
            Some(Ok(key)) => {
                if let Some(other) = self.lines.insert((section.clone(), key), line) {
                    self.mistake(value, format!("{shown} is set on line {other} too"));
                }
            }
        }
    }
}

fn scalar(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => {
            i64::from_str_radix(number.as_str(), number.radix()).ok().map(|number| number.to_string())
        }
        DeValue::Float(number) => Some(number.as_str().into()),
        DeValue::Boolean(flag) => Some(flag.to_string()),
        // TOML takes 12:00:00 for a time of day, and here it is a duration.
        DeValue::Datetime(time) => Some(time.to_string()),
        DeValue::Array(_) | DeValue::Table(_) => None,
    }
}

/// Quoted unless TOML would read it back the same without.
fn literal(text: &str) -> String {
    let is_bare = text.parse::<i64>().is_ok_and(|number| number.to_string() == text) || text.parse::<bool>().is_ok();
    if is_bare { text.into() } else { toml::Value::from(text).to_string() }
}

/// Names have only letters, digits, dashes, underscores and dots.
fn name(text: &str) -> String {
    if text.contains('.') { format!("\"{text}\"") } else { text.into() }
}

pub(crate) fn write_table(table: &Table, out: &mut String) {
    for (key, text) in table {
        let key =
            key.split_once("resource.").map_or(key.clone(), |(start, own)| format!("{start}resource.{}", name(own)));
        let value = if is_list(&key) {
            format!("[{}]", items(text).map(literal).collect::<Vec<_>>().join(", "))
        } else {
            literal(text)
        };
        let _ = writeln!(out, "{key} = {value}");
    }
}

pub(crate) fn write(document: &Document) -> String {
    let mut out = String::new();
    for (section, table) in document.sections() {
        match section {
            Section::Site => {}
            Section::Queue(own) => out += &format!("\n[queues.{}]\n", name(&own)),
            Section::Complex(own) => out += &format!("\n[complexes.{}]\n", name(&own)),
        }
        write_table(table, &mut out);
    }
    out.trim_start().into()
}
