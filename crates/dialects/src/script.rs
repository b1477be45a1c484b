//! Reading a job script, and the directives in it.

use anyhow::{Context, Result, bail};
use bstr::ByteSlice;
use qyard_frontend::{say, text};
use qyard_model::api::Submission;
use qyard_model::{Bytes, limits};

use crate::options::{Given, Table};

/// Clean of what Windows adds, and of blank lines before a `#!`.
pub(crate) fn read(path: &std::path::Path) -> Result<Bytes> {
    let content = text::read(path, "the script", limits::SCRIPT_BYTES)?;
    let script = text::clean(&content);
    let trimmed = script.trim_ascii_start();
    Ok(if trimmed.starts_with(b"#!") { trimmed } else { &script }.into())
}

/// What its `#!` line names.
pub(crate) fn interpreter(script: &[u8]) -> Option<Vec<Bytes>> {
    let line = script.lines().next()?.strip_prefix(b"#!")?.trim_ascii();
    let (program, argument) = text::split_interpreter(line);
    (!program.is_empty()).then(|| [program, argument].into_iter().filter(|word| !word.is_empty()).collect())
}

pub(crate) fn base_name(path: &[u8]) -> Bytes {
    let name = path.rsplit_str("/").next().unwrap_or_default();
    name[..name.len().min(limits::NAME_BYTES)].into()
}

/// Has the job run a copy of the script.
pub(crate) fn install(job: &mut Submission, script: Bytes, interpreter: Vec<Bytes>, arguments: &[Bytes]) {
    (job.script, job.script_at) = (Some(script), Some(interpreter.len()));
    job.command = [&interpreter, arguments].concat();
}

#[derive(Clone, Copy)]
pub(crate) struct Directives<'a> {
    pub(crate) prefix: &'a [u8],
    pub(crate) table: Table,
    /// Otherwise they count anywhere in the script.
    pub(crate) end_at_first_command: bool,
}

fn is_comment(line: &[u8]) -> bool {
    line.trim_ascii_start().first().is_none_or(|byte| *byte == b'#')
}

impl Directives<'_> {
    /// `#sbatch is neat` is only a comment.
    fn options_on(self, line: &[u8]) -> Option<&[u8]> {
        let (prefix, rest) = line.split_at_checked(self.prefix.len())?;
        let is_exact =
            prefix == self.prefix && rest.first().is_some_and(|byte| byte.is_ascii_whitespace() || !byte.is_ascii());
        (is_exact || (prefix.eq_ignore_ascii_case(self.prefix) && rest.trim_ascii().starts_with(b"-"))).then_some(rest)
    }

    /// The number of the first line before any command that has an option, or a dash or blank from a web page.
    pub(crate) fn first_line(self, script: &[u8]) -> Option<usize> {
        let has_option = |line| {
            self.options_on(line)
                .is_some_and(|text| text.trim_ascii().first().is_some_and(|byte| *byte == b'-' || !byte.is_ascii()))
        };
        script.lines().take_while(|line| is_comment(line)).position(has_option).map(|at| at + 1)
    }

    /// The number of the first that comes too late to count.
    pub(crate) fn late_line(self, script: &[u8]) -> Option<usize> {
        let mut rest = (1..).zip(script.lines()).skip_while(|(_, line)| is_comment(line));
        rest.find(|(_, line)| self.end_at_first_command && self.options_on(line).is_some()).map(|(number, _)| number)
    }

    pub(crate) fn read(self, script: &[u8]) -> Result<Given> {
        let (mut given, mut has_warned) = (Given::default(), false);
        for (number, line) in
            (1..).zip(script.lines().take_while(|line| !self.end_at_first_command || is_comment(line)))
        {
            if let Some(text) = self.options_on(line) {
                given = given.then(self.parse(text).with_context(|| format!("line {number}"))?);
            } else if self.options_on(line.trim_ascii_start()).is_some() && !std::mem::replace(&mut has_warned, true) {
                say(format_args!("line {number}: a directive that is indented does not count"));
            }
        }
        Ok(given)
    }

    pub(crate) fn parse(self, text: &[u8]) -> Result<Given> {
        let given = self.table.parse(&words(text)?)?;
        match given.operands.first() {
            Some(word) if word.first().is_some_and(|byte| !byte.is_ascii()) => {
                bail!("Invalid directive found in batch script: {word} (it starts with a special dash or blank)")
            }
            Some(word) => bail!("Invalid directive found in batch script: {word}"),
            None => Ok(given),
        }
    }
}

/// As these systems split a line, which is not as a shell does: a `#` starts a comment even within a
/// word, and a backslash stays unless it comes before what it would guard.
fn words(line: &[u8]) -> Result<Vec<Bytes>> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<Vec<u8>>, None);
    let mut bytes = line.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        match (byte, quote) {
            (b'\\', _) => {
                word.get_or_insert_default().push(bytes.next_if(|next| b" \t\"'#\\".contains(next)).unwrap_or(byte))
            }
            (b'"' | b'\'', None) => (word, quote) = (Some(word.unwrap_or_default()), Some(byte)),
            (_, Some(open)) if byte == open => quote = None,
            (b'#', None) => break,
            (_, None) if byte.is_ascii_whitespace() => words.extend(word.take().map(Bytes)),
            _ => word.get_or_insert_default().push(byte),
        }
    }
    if quote.is_some() {
        bail!("a quote is not closed");
    }
    words.extend(word.map(Bytes));
    Ok(words)
}
