//! The two kinds of format that `squeue` and `sinfo` take, and sorting by their fields.

use anyhow::{Result, anyhow};

use crate::options::Given;
use crate::values::{number, push_padded, split_list};

pub(super) struct Field<T> {
    /// A blank if it has none.
    pub(super) letter: char,
    /// Separated by blanks.
    pub(super) names: &'static str,
    pub(super) title: &'static str,
    pub(super) value: fn(&T) -> String,
}

macro_rules! fields {
    ($($letter:literal $names:literal $title:literal => $value:expr,)+) => {
        &[$($crate::slurm::columns::Field { letter: $letter, names: $names, title: $title, value: $value }),+]
    };
}
pub(super) use fields;

/// In parts, of which a command may treat some apart.
pub(super) type Fields<T> = &'static [&'static [Field<T>]];

struct Column<T: 'static> {
    field: &'static Field<T>,
    /// 0 for as wide as the value.
    width: usize,
    is_right: bool,
    suffix: String,
}

pub(super) struct Format<T: 'static> {
    prefix: String,
    columns: Vec<Column<T>>,
}

fn unknown(name: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("Invalid job format specification: {name}")
}

fn find<T>(fields: Fields<T>, name: &str) -> Result<&'static Field<T>> {
    let is_meant = |field: &&Field<T>| {
        name == field.letter.encode_utf8(&mut [0; 4])
            || field.names.split(' ').any(|own| own.eq_ignore_ascii_case(name))
    };
    fields.iter().copied().flatten().find(is_meant).filter(|_| !name.trim().is_empty()).ok_or_else(|| unknown(name))
}

/// `.12` in front of the rest.
fn layout(text: &str) -> Result<(bool, Option<usize>, &str)> {
    let rest = text.strip_prefix('.').unwrap_or(text);
    let (digits, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
    let width = (!digits.is_empty()).then(|| number::<u16>(digits).ok_or_else(|| unknown(digits))).transpose()?;
    Ok((rest.len() < text.len(), width.map(usize::from), after))
}

impl<T> Format<T> {
    /// From `-o` or `-O`, from the variables for them, or else `usual`.
    pub(super) fn chosen(fields: Fields<T>, given: &Given, variable: &str, usual: &str) -> Result<Self> {
        let from_environment =
            |suffix| std::env::var(format!("{variable}{suffix}")).ok().filter(|_| !given.has("long"));
        match given.last_of(&["format", "Format"]).map(|(key, text)| (key, String::from_utf8_lossy(text))) {
            Some(("format", text)) => Self::of_letters(fields, &text),
            Some((_, text)) => Self::of_names(fields, &text),
            None => match (from_environment(""), from_environment("2")) {
                (None, Some(names)) => Self::of_names(fields, &names),
                (letters, _) => Self::of_letters(fields, letters.as_deref().unwrap_or(usual)),
            },
        }
    }

    /// `%.18i %9P`.
    fn of_letters(fields: Fields<T>, text: &str) -> Result<Self> {
        if text == "%all" {
            let all = fields
                .iter()
                .copied()
                .flatten()
                .filter(|field| field.letter != ' ')
                .map(|field| format!("%{}", field.letter));
            return Self::of_letters(fields, &all.collect::<Vec<_>>().join("|"));
        }
        let mut pieces = text.split('%');
        let mut format = Self { prefix: pieces.next().unwrap_or_default().into(), columns: Vec::new() };
        while let Some(piece) = pieces.next() {
            if piece.is_empty() {
                let text = format.columns.last_mut().map_or(&mut format.prefix, |column| &mut column.suffix);
                *text += &format!("%{}", pieces.next().unwrap_or_default());
                continue;
            }
            let (is_right, width, rest) = layout(piece.trim_start_matches(['#', '-']))?;
            let (letter, suffix) = rest.split_at(rest.chars().next().map_or(0, char::len_utf8));
            format.columns.push(Column {
                field: find(fields, letter)?,
                width: width.unwrap_or(0),
                is_right,
                suffix: suffix.into(),
            });
        }
        Ok(format)
    }

    /// `jobid:.18,name:|`.
    fn of_names(fields: Fields<T>, text: &str) -> Result<Self> {
        let column = |item: &str| {
            let (name, (is_right, width, suffix)) = match item.split_once(':') {
                Some((name, rest)) => (name, layout(rest)?),
                None => (item, (false, Some(20), "")),
            };
            Ok(Column { field: find(fields, name.trim())?, width: width.unwrap_or(0), is_right, suffix: suffix.into() })
        };
        Ok(Self {
            prefix: String::new(),
            columns: text.split(',').filter(|item| !item.is_empty()).map(column).collect::<Result<_>>()?,
        })
    }

    pub(super) fn fields(&self) -> impl Iterator<Item = &'static Field<T>> {
        self.columns.iter().map(|column| column.field)
    }

    pub(super) fn table<'a>(&self, has_header: bool, rows: impl IntoIterator<Item = &'a T>) -> String {
        let mut text = String::new();
        if has_header {
            self.add_line(&mut text, None);
        }
        rows.into_iter().for_each(|row| self.add_line(&mut text, Some(row)));
        text
    }

    /// Without a row, the titles.
    fn add_line(&self, text: &mut String, row: Option<&T>) {
        *text += &self.prefix;
        for Column { field, width, is_right, suffix } in &self.columns {
            let value = row.map_or_else(|| field.title.into(), field.value);
            // Part of a span of time would be another span.
            let is_cut = *width > 0 && value.len() > *width && !(row.is_some() && field.title.starts_with("TIME"));
            let end = is_cut.then(|| value.char_indices().nth(*width)).flatten().map_or(value.len(), |(at, _)| at);
            push_padded(text, &value[..end], *width, *is_right);
            *text += suffix;
        }
        text.push('\n');
    }
}

impl<T> Field<T> {
    /// The part must be a `static`, as a `const` has no one address.
    pub(super) fn is_among(&self, part: &[Self]) -> bool {
        part.iter().any(|field| std::ptr::eq(field, self))
    }
}

/// From `--sort=P,-t`: each field, and whether it is to descend.
pub(super) fn sort_keys<T>(fields: Fields<T>, given: &Given) -> Result<Vec<(&'static Field<T>, bool)>> {
    let list = given.text("sort").unwrap_or_default();
    split_list(&list)
        .map(|key| Ok((find(fields, key.trim_start_matches(['+', '-', '#']))?, key.starts_with('-'))))
        .collect()
}

/// Runs of digits count as numbers.
pub(super) fn sort<T>(rows: &mut [T], keys: &[(&Field<T>, bool)]) {
    for (field, descends) in keys.iter().rev() {
        let key = |row: &T| {
            let value = (field.value)(row);
            // A longer span of time has more parts.
            let parts = if field.title.starts_with("TIME") { value.matches([':', '-']).count() } else { 0 };
            let runs = value.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
            (
                value.starts_with("UNLIMITED"),
                parts,
                runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run.to_vec()))
                    .collect::<Vec<_>>(),
            )
        };
        if *descends {
            rows.sort_by_cached_key(|row| std::cmp::Reverse(key(row)))
        } else {
            rows.sort_by_cached_key(key)
        }
    }
}

/// Prints what `show` gives once, or again and again if `--iterate` says so.
pub(super) fn iterate(given: &Given, mut show: impl FnMut() -> Result<String>) -> Result<crate::ExitStatus> {
    let seconds = super::job::count(given, "iterate")?;
    loop {
        let is_dated = (given.has("long") || seconds.is_some()) && !given.has("noheader");
        let date = is_dated.then(|| crate::values::format_time(qyard_model::Time::now(), "%a %b %d %H:%M:%S %Y\n"));
        crate::print(date.unwrap_or_default() + &show()?)?;
        let Some(seconds) = seconds else { return Ok(0) };
        crate::print("\n")?;
        std::thread::sleep(std::time::Duration::from_secs(seconds.into()));
    }
}
