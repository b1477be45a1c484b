//! Tables of options, each of which serves a command line, directives and help.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use lexopt::Arg;
use qyard_model::{Bytes, Tags};

pub(crate) struct Opt {
    /// Its names, and then a word for each value: `-J --job-name NAME`. A value in brackets is optional.
    spelling: &'static str,
    effect: Effect,
}

enum Effect {
    /// With its help.
    Acts(&'static str),
    /// It is recorded with the job.
    Describes,
    /// With the reason, or what to use instead.
    Refused(&'static str),
}

pub(crate) const fn acts(spelling: &'static str, help: &'static str) -> Opt {
    Opt { spelling, effect: Effect::Acts(help) }
}

pub(crate) const fn describes(spelling: &'static str) -> Opt {
    Opt { spelling, effect: Effect::Describes }
}

pub(crate) const fn refused(spelling: &'static str, why: &'static str) -> Opt {
    Opt { spelling, effect: Effect::Refused(why) }
}

/// `[HOW]` is, and `[MODEL:]N` is not.
fn is_optional(value: &str) -> bool {
    value.starts_with('[') && value.find(']') == Some(value.len() - 1)
}

impl Opt {
    fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.spelling.split(' ').take_while(|word| word.starts_with('-'))
    }

    fn values(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.spelling.split(' ').skip_while(|word| word.starts_with('-'))
    }

    /// The first long name, or else the first, without dashes.
    fn key(&self) -> &'static str {
        let long = self.names().find(|name| name.starts_with("--"));
        long.or(self.names().next()).unwrap_or_default().trim_start_matches('-')
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Misuse {
    #[error("unrecognized option '{0}'")]
    Unknown(Bytes),
    #[error("invalid option -- '{0}'")]
    UnknownLetter(Bytes),
    #[error("option '{0}' is ambiguous; possibilities: '{1}'")]
    Ambiguous(Bytes, String),
    #[error("option '{0}' requires an argument")]
    NoValue(&'static str),
    #[error("option requires an argument -- '{0}'")]
    NoValueForLetter(char),
    #[error("option '{0}' doesn't allow an argument")]
    Value(&'static str),
}

/// What qyard does not do, named as the user wrote it, and why or what to use instead.
#[derive(Debug, thiserror::Error)]
#[error("{0} is not supported by qyard: {1}")]
pub(crate) struct Unsupported(pub(crate) String, pub(crate) &'static str);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Syntax {
    /// As `getopt_long`, with options anywhere.
    Mixed,
    /// The same, up to the first operand.
    Leading,
    /// Whole words after one dash, with their values apart.
    MixedWords,
    LeadingWords,
}

/// In parts, which commands share. Where a name is in two, the first counts.
#[derive(Clone, Copy)]
pub(crate) struct Table(pub(crate) Syntax, pub(crate) &'static [&'static [Opt]]);

#[derive(Clone)]
struct Item {
    key: &'static str,
    /// Empty if it has none. Two are joined by a blank.
    value: Bytes,
    describes: bool,
}

/// Options in the order given, so that a later one can override an earlier.
#[derive(Clone, Default)]
pub(crate) struct Given {
    items: Vec<Item>,
    pub(crate) operands: Vec<Bytes>,
}

impl Table {
    fn options(self) -> impl Iterator<Item = &'static Opt> {
        self.1.iter().copied().flatten()
    }

    /// A long name may be cut short.
    fn find(self, typed: &str) -> Result<(&'static Opt, &'static str), Misuse> {
        let candidates = self.options().filter(|option| option.spelling.contains(typed));
        let mut found = Vec::new();
        for option in candidates {
            if let Some(name) = option.names().find(|name| *name == typed) {
                return Ok((option, name));
            }
            found.extend(
                option
                    .names()
                    .find(|name| typed.starts_with("--") && name.starts_with(typed))
                    .map(|name| (option, name)),
            );
        }
        found.sort_by_key(|(_, name)| *name);
        found.dedup_by_key(|(_, name)| *name);
        match found[..] {
            [only] => Ok(only),
            [] => Err(Misuse::Unknown(typed.into())),
            _ => Err(Misuse::Ambiguous(typed.into(), found.iter().map(|it| it.1).collect::<Vec<_>>().join("' '"))),
        }
    }

    pub(crate) fn parse(self, words: &[Bytes]) -> anyhow::Result<Given> {
        let mut given = Given::default();
        match self.0 {
            Syntax::Mixed | Syntax::Leading => self.parse_letters(words, &mut given)?,
            Syntax::MixedWords | Syntax::LeadingWords => self.parse_words(words, &mut given)?,
        }
        Ok(given)
    }

    fn parse_letters(self, words: &[Bytes], given: &mut Given) -> anyhow::Result<()> {
        let mut parser = lexopt::Parser::from_args(words.iter().map(|word| OsStr::from_bytes(word)));
        parser.set_short_equals(false);
        while let Some(argument) = parser.next()? {
            let (letter, (option, name)) = match argument {
                Arg::Long(name) => (None, self.find(&format!("--{name}"))?),
                Arg::Short(letter) => {
                    let unknown = |_| Misuse::UnknownLetter(letter.to_string().as_str().into());
                    (Some(letter), self.find(&format!("-{letter}")).map_err(unknown)?)
                }
                Arg::Value(operand) => {
                    given.operands.push(operand.into());
                    if self.0 == Syntax::Leading {
                        given.operands.extend(parser.raw_args()?.map(Bytes::from));
                    }
                    continue;
                }
            };
            option.check(name)?;
            let value = match option.values().next() {
                None if letter.is_none() && parser.optional_value().is_some() => Err(Misuse::Value(name))?,
                None => None,
                Some(value) if is_optional(value) => parser.optional_value(),
                Some(_) => {
                    Some(parser.value().map_err(|_| letter.map_or(Misuse::NoValue(name), Misuse::NoValueForLetter))?)
                }
            };
            given.add(option, value.map(Bytes::from).unwrap_or_default());
        }
        Ok(())
    }

    fn parse_words(self, words: &[Bytes], given: &mut Given) -> anyhow::Result<()> {
        let mut words = words.iter().peekable();
        while let Some(word) = words.next() {
            if **word == *b"--" {
                given.operands.extend(words.by_ref().cloned());
            } else if word.len() < 2 || !word.starts_with(b"-") {
                given.operands.push(word.clone());
                if self.0 == Syntax::LeadingWords {
                    given.operands.extend(words.by_ref().cloned());
                }
            } else {
                let (option, name) = self.find(&word.to_string())?;
                option.check(name)?;
                let mut values = Vec::new();
                for value in option.values() {
                    let is_optional = is_optional(value);
                    let word = words.next_if(|word| !(is_optional && word.starts_with(b"-")));
                    values.extend(
                        if is_optional { word } else { Some(word.ok_or(Misuse::NoValue(name))?) }.map(|word| &word[..]),
                    );
                }
                // The one option that may have a word before its value.
                if name == "-binding" && values.iter().all(|word| [&b"env"[..], b"pe", b"set"].contains(word)) {
                    values.extend(words.next().map(|word| &word[..]));
                }
                given.add(option, Bytes(values.join(&b' ')));
            }
        }
        Ok(())
    }

    /// Gives those options the values of these environment variables, each the option's key in capitals after `prefix`.
    pub(crate) fn environment(self, prefix: &str, renamed: &[(&str, &str)]) -> anyhow::Result<Given> {
        let mut given = Given::default();
        for (name, value) in std::env::vars_os().filter(|(_, value)| !value.is_empty()) {
            let Some(name) = name.to_str().and_then(|name| name.strip_prefix(prefix)) else { continue };
            let key = renamed.iter().find(|(from, _)| *from == name).map(|(_, key)| (*key).to_owned());
            let key = key.unwrap_or_else(|| name.to_ascii_lowercase().replace('_', "-"));
            if let Some(option) = self.options().find(|option| option.key() == key) {
                option.check(&format!("{prefix}{name}"))?;
                let is_flag = option.values().all(is_optional);
                if !(is_flag && (value == "0" || value.eq_ignore_ascii_case("no"))) {
                    given.add(option, if is_flag { Bytes::default() } else { value.into() });
                }
            }
        }
        Ok(given)
    }

    pub(crate) fn help(self, usage: &str) -> String {
        let (mut text, mut recorded) = (format!("usage: {usage}\n\n"), Vec::new());
        for option in self.options() {
            match option.effect {
                Effect::Acts(help) => text += &format!("  {:<34} {help}\n", option.spelling),
                Effect::Describes => recorded.extend(option.names().last()),
                Effect::Refused(_) => {}
            }
        }
        if !recorded.is_empty() {
            let lines: Vec<_> = recorded.chunks(6).map(|names| format!("  {}\n", names.join(" "))).collect();
            text += &format!("\nOnly recorded with the job:\n{}", lines.concat());
        }
        text + "\nThis is qyard. It refuses any other option by name.\n"
    }
}

impl Opt {
    fn check(&self, name: &str) -> Result<(), Unsupported> {
        if let Effect::Refused(why) = self.effect { Err(Unsupported(name.into(), why)) } else { Ok(()) }
    }
}

impl Given {
    fn add(&mut self, option: &Opt, value: Bytes) {
        self.items.push(Item { key: option.key(), value, describes: matches!(option.effect, Effect::Describes) });
    }

    pub(crate) fn set(&mut self, key: &'static str, value: impl Into<Bytes>) {
        self.items.push(Item { key, value: value.into(), describes: false });
    }

    /// With the options of `later` overriding these.
    pub(crate) fn then(mut self, later: Self) -> Self {
        self.items.extend(later.items);
        Self { operands: later.operands, ..self }
    }

    /// With these standing in only for the options that `typed` lacks.
    pub(crate) fn beneath(mut self, typed: Self) -> Self {
        self.items.retain(|item| !typed.has(item.key));
        self.then(typed)
    }

    /// An unset shell variable must not turn a filter into none.
    pub(crate) fn refuse_empty(&self, keys: &[&str]) -> anyhow::Result<()> {
        let is_empty = |value: &Bytes| value.iter().all(|byte| *byte == b',' || byte.is_ascii_whitespace());
        if let Some((key, _)) = self.items().find(|(key, value)| keys.contains(key) && is_empty(value)) {
            anyhow::bail!("the option {key} has an empty value");
        }
        anyhow::ensure!(!self.operands.iter().any(is_empty), "an empty word names no job");
        Ok(())
    }

    /// That the option, if it is given, has one of these letters or several.
    pub(crate) fn check_letters(&self, key: &str, letters: &str) -> Result<(), crate::values::Invalid> {
        let odd = self
            .items()
            .find(|(own, value)| *own == key && !value.iter().all(|byte| letters.as_bytes().contains(byte)));
        odd.map_or(Ok(()), |(_, value)| {
            Err(crate::values::Invalid(format!("invalid option argument \"-{key} {value}\"")))
        })
    }

    /// Forgets all before the last of this option.
    pub(crate) fn start_at(&mut self, key: &str) {
        self.items.drain(..self.items.iter().rposition(|item| item.key == key).unwrap_or(0));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub(crate) fn items(&self) -> impl DoubleEndedIterator<Item = (&'static str, &Bytes)> {
        self.items.iter().map(|item| (item.key, &item.value))
    }

    /// Of options that exclude each other.
    pub(crate) fn last_of(&self, keys: &[&str]) -> Option<(&'static str, &Bytes)> {
        self.items().rfind(|(key, _)| keys.contains(key))
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Bytes> {
        self.last_of(&[key]).map(|(_, value)| value)
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    /// Safe to show.
    pub(crate) fn text(&self, key: &str) -> Option<String> {
        self.get(key).map(Bytes::to_string)
    }

    /// The items of all its comma-separated values.
    pub(crate) fn list(&self, wanted: &str) -> Vec<String> {
        let values = self.items().filter(|(key, _)| *key == wanted).map(|(_, value)| value.to_string());
        values.flat_map(|value| crate::values::split_list(&value).map(String::from).collect::<Vec<_>>()).collect()
    }

    pub(crate) fn tags(&self) -> Tags {
        let described = self.items.iter().filter(|item| item.describes);
        described
            .map(|item| (item.key.into(), if item.value.is_empty() { "true".into() } else { item.value.clone() }))
            .collect()
    }
}
