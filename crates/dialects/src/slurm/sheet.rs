//! Tables as Slurm's accounting commands print them.

use anyhow::{Result, anyhow};

use crate::options::{Given, Opt, acts};
use crate::values::{push_padded, split_list};

pub(super) const LAYOUT: &[Opt] = &[
    acts("-n --noheader", "no titles"),
    acts("-p --parsable", "fields end with |"),
    acts("-P --parsable2", "fields are separated by |"),
    acts("--delimiter TEXT", "in place of |"),
];

pub(super) struct Sheet {
    columns: Vec<(&'static str, i32)>,
    /// Between fields, and after the last. Without them, fields have their widths.
    delimiters: Option<(String, String)>,
}

impl Sheet {
    /// Gives the known fields that `names` mean: each may be cut short, and have `%WIDTH` after it.
    pub(super) fn new<T: Copy>(given: &Given, names: &str, known: &[(&'static str, i32, T)]) -> Result<(Self, Vec<T>)> {
        let find = |item: &str| {
            let (name, width) =
                item.split_once('%').map_or((item, None), |(name, width)| (name, width.parse::<i16>().ok()));
            let is_start = |title: &str| title.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
            let found = known
                .iter()
                .find(|field| field.0.eq_ignore_ascii_case(name))
                .or(known.iter().find(|field| is_start(field.0)));
            let &(title, usual, value) = found.ok_or_else(|| anyhow!("Invalid field requested: \"{name}\""))?;
            Ok(((title, width.filter(|width| *width != 0).map_or(usual, i32::from)), value))
        };
        let (columns, values) = split_list(names).map(find).collect::<Result<_>>()?;
        let delimiter = given.get("delimiter").map_or("|".into(), |text| String::from_utf8_lossy(text).into_owned());
        let last = |(key, _)| if key == "parsable" { delimiter.clone() } else { String::new() };
        let delimiters = given.last_of(&["parsable", "parsable2"]).map(last).map(|last| (delimiter, last));
        Ok((Self { columns, delimiters }, values))
    }

    pub(super) fn header(&self, given: &Given) -> String {
        let mut text = String::new();
        if !given.has("noheader") {
            let fitted = |(title, width): &(&str, i32)| {
                title
                    .chars()
                    .take(if self.delimiters.is_some() { usize::MAX } else { width.unsigned_abs() as usize })
                    .collect()
            };
            self.add(&mut text, self.columns.iter().map(fitted));
            if self.delimiters.is_none() {
                self.add(&mut text, self.columns.iter().map(|(_, width)| "-".repeat(width.unsigned_abs() as usize)));
            }
        }
        text
    }

    pub(super) fn add(&self, text: &mut String, values: impl Iterator<Item = String>) {
        if let Some((between, last)) = &self.delimiters {
            return text.extend([&values.collect::<Vec<_>>().join(between), last.as_str(), "\n"]);
        }
        for (mut value, (_, width)) in values.zip(&self.columns) {
            let room = width.unsigned_abs() as usize;
            if value.chars().count() > room {
                value = value.chars().take(room - 1).chain(['+']).collect();
            }
            push_padded(text, &value, room, *width > 0);
            text.push(' ');
        }
        text.push('\n');
    }
}
