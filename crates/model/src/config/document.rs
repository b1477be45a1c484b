//! The configuration as people write it: sections of keys, each with its text.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::keys::{is_list, items, tidy};
use crate::{DEFAULT_QUEUE, Refusal, printable};

/// A list is its items with commas between.
pub type Table = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Document {
    pub site: Table,
    pub queues: BTreeMap<String, Table>,
    pub complexes: BTreeMap<String, Table>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Section {
    Queue(String),
    Complex(String),
    Site,
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Site => f.write_str("this host"),
            Self::Queue(name) => write!(f, "queue {}", printable(name.as_bytes())),
            Self::Complex(name) => write!(f, "complex {}", printable(name.as_bytes())),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Edit {
    Create,
    Delete,
    Set(String, String),
    Unset(String),
    /// These two change a list by the items given.
    Add(String, String),
    Remove(String, String),
}

/// Without a key, the section itself came (`new` is set) or went.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Difference {
    pub section: Section,
    pub key: Option<String>,
    pub old: Option<String>,
    pub new: Option<String>,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let place = place(&self.section, self.key.as_deref());
        let [old, new] = [&self.old, &self.new].map(|text| text.as_ref().map(|text| printable(text.as_bytes())));
        match (old, new) {
            (None, _) if self.key.is_none() => write!(f, "+ {place}"),
            (_, None) if self.key.is_none() => write!(f, "- {place}"),
            (Some(old), Some(new)) => write!(f, "~ {place} = {new} (was {old})"),
            (None, Some(new)) => write!(f, "+ {place} = {new}"),
            (old, None) => write!(f, "- {place} = {}", old.unwrap_or_default()),
        }
    }
}

fn place(section: &Section, key: Option<&str>) -> String {
    match (section, key.map(|key| printable(key.as_bytes()))) {
        (_, None) => section.to_string(),
        (Section::Site, Some(key)) => key.into(),
        (_, Some(key)) => format!("{section}: {key}"),
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", place(&self.section, self.key.as_deref()), self.message)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub section: Section,
    pub key: Option<String>,
    pub message: String,
}

impl Problem {
    pub fn new(section: &Section, key: Option<&str>, message: impl fmt::Display) -> Self {
        Self { section: section.clone(), key: key.map(Into::into), message: message.to_string() }
    }
}

impl Document {
    /// That of a new daemon.
    pub fn initial() -> Self {
        Self { queues: [(DEFAULT_QUEUE.into(), Table::new())].into(), ..Self::default() }
    }

    pub fn sections(&self) -> impl Iterator<Item = (Section, &Table)> {
        let queues = self.queues.iter().map(|(name, table)| (Section::Queue(name.clone()), table));
        let complexes = self.complexes.iter().map(|(name, table)| (Section::Complex(name.clone()), table));
        [(Section::Site, &self.site)].into_iter().chain(queues).chain(complexes)
    }

    /// With the name of its section counted for each key, as differences and problems repeat it.
    pub fn bytes(&self) -> usize {
        let named = self.queues.iter().chain(&self.complexes).map(|(name, table)| (name.len(), table));
        let size = |(name, table): (usize, &Table)| {
            name + table.iter().map(|(key, text)| name + key.len() + text.len()).sum::<usize>()
        };
        named.chain([(0, &self.site)]).map(size).sum()
    }

    pub fn table(&self, section: &Section) -> Option<&Table> {
        match section {
            Section::Site => Some(&self.site),
            Section::Queue(name) => self.queues.get(name),
            Section::Complex(name) => self.complexes.get(name),
        }
    }

    fn table_mut(&mut self, section: &Section) -> Result<&mut Table, Refusal> {
        let (table, noun) = match section {
            Section::Site => return Ok(&mut self.site),
            Section::Queue(name) => (self.queues.get_mut(name), "queue"),
            Section::Complex(name) => (self.complexes.get_mut(name), "complex"),
        };
        table.ok_or_else(|| Refusal::not_found(format!("there is no {section}; `qyard {noun} list` shows them all")))
    }

    /// Returns the key as it is stored, if the edit has one. Whether the result makes sense is for `Config::read`.
    pub fn edit(&mut self, section: &Section, edit: &Edit) -> Result<Option<String>, Refusal> {
        let (Edit::Set(key, _) | Edit::Unset(key) | Edit::Add(key, _) | Edit::Remove(key, _)) = edit else {
            return self.create_or_delete(section, *edit == Edit::Create).map(|()| None);
        };
        let (table, key) = (self.table_mut(section)?, tidy(key));
        let shown = printable(key.as_bytes());
        let mut list: Vec<&str> = table.get(&key).map_or_else(Vec::new, |text| items(text).collect());
        let text = match edit {
            Edit::Add(..) | Edit::Remove(..) if !is_list(&key) => {
                return Err(Refusal::invalid(format!("{shown} is not a list, so set it with =")));
            }
            Edit::Set(_, text) if is_list(&key) => items(text).collect::<Vec<_>>().join(", "),
            Edit::Set(_, text) => text.trim().into(),
            Edit::Add(_, more) => {
                let mut seen = BTreeSet::new();
                list.extend(items(more));
                list.retain(|item| seen.insert(*item));
                list.join(", ")
            }
            Edit::Remove(_, gone) => {
                let (gone, had): (BTreeSet<_>, BTreeSet<_>) = (items(gone).collect(), list.iter().copied().collect());
                if let Some(item) = gone.difference(&had).next() {
                    return Err(Refusal::not_found(format!("{} is not in {shown}", printable(item.as_bytes()))));
                }
                list.retain(|item| !gone.contains(item));
                list.join(", ")
            }
            _ => {
                table.remove(&key).ok_or_else(|| Refusal::not_found(format!("{section} has no setting {shown}")))?;
                return Ok(Some(key));
            }
        };
        table.insert(key.clone(), text);
        Ok(Some(key))
    }

    fn create_or_delete(&mut self, section: &Section, is_creation: bool) -> Result<(), Refusal> {
        match self.table_mut(section) {
            Ok(_) if is_creation => return Err(Refusal::conflict(format!("{section} exists already"))),
            Err(refusal) if !is_creation => return Err(refusal),
            _ => {}
        }
        let (tables, name) = match section {
            Section::Queue(name) => (&mut self.queues, name),
            Section::Complex(name) => (&mut self.complexes, name),
            Section::Site => return Err(Refusal::invalid("only queues and complexes can be deleted")),
        };
        if tables.remove(name).is_none() {
            tables.insert(name.clone(), Table::new());
        }
        Ok(())
    }

    pub fn differences_to(&self, new: &Self) -> Vec<Difference> {
        fn flat(document: &Document) -> BTreeMap<(Section, Option<&str>), &str> {
            let mut flat = BTreeMap::new();
            for (section, table) in document.sections() {
                flat.extend(table.iter().map(|(key, text)| ((section.clone(), Some(key.as_str())), text.as_str())));
                flat.insert((section, None), "");
            }
            flat
        }
        let (old, new) = (flat(self), flat(new));
        let places: BTreeSet<_> = old.keys().chain(new.keys()).filter(|at| old.get(at) != new.get(at)).collect();
        let difference = |at: &(Section, Option<&str>)| Difference {
            section: at.0.clone(),
            key: at.1.map(Into::into),
            old: old.get(at).map(|text| (*text).into()),
            new: new.get(at).map(|text| (*text).into()),
        };
        places.into_iter().map(difference).collect()
    }
}
