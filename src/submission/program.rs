//! What a job runs: a program, a shell line, or a script that stays in place or is copied.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bstr::ByteSlice;
use qyard_host::machine;
use qyard_model::{Bytes, DEFAULT_PATH, limits, printable};

use super::directives::{self, Directives};
use super::options::Options;
use crate::{Usage, text};

const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "ksh"];
/// These read Windows line ends and a byte order mark by themselves; only the kernel does not.
const TAKE_WINDOWS_FILES: [&str; 5] = ["python", "perl", "ruby", "node", "julia"];
/// A shell would make nonsense of these, or do harm with them.
const OTHER_LANGUAGES: [&str; 9] = ["py", "pl", "r", "rb", "jl", "js", "m", "tcl", "csh"];

#[derive(Default)]
pub(super) struct Program {
    pub(super) command: Vec<Bytes>,
    pub(super) script: Option<Bytes>,
    pub(super) script_at: Option<usize>,
    pub(super) has_default_shell: bool,
    /// Where the program or script is, if that is known.
    pub(super) file: Option<PathBuf>,
    pub(super) name: Bytes,
    pub(super) summary: Option<Bytes>,
    pub(super) directives: Directives,
}

fn base_name(word: &[u8]) -> Bytes {
    let name = word.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
    name[..name.len().min(limits::NAME_BYTES)].into()
}

impl Program {
    pub(super) fn shell_line(line: OsString, arguments: Vec<OsString>) -> Result<Self> {
        let line = Bytes::from(line);
        ensure!(
            !line.trim_ascii().iter().all(u8::is_ascii_digit),
            Usage(format!("-c takes a shell line, not '{line}'; CPUs are --cpus N"))
        );
        let name = line
            .fields_with(char::is_whitespace)
            // Other users see the name, and a variable set in front of the command may be a secret.
            .next()
            .filter(|word| !word.contains(&b'='))
            .map(base_name)
            .filter(|name| !name.is_empty())
            .unwrap_or("shell".into());
        let mut command = vec![machine::default_shell().into(), "-c".into(), line.clone()];
        command.extend(
            (!arguments.is_empty()).then(|| name.clone()).into_iter().chain(arguments.into_iter().map(Into::into)),
        );
        Ok(Self { command, name, summary: Some(line), has_default_shell: true, ..Self::default() })
    }

    pub(super) fn find(words: Vec<OsString>, options: &Options) -> Result<Self> {
        let mut words: Vec<Bytes> = words.into_iter().map(Into::into).collect();
        if words.first().is_none_or(|first| **first == *b"-") {
            return Self::from_standard_input(words.into_iter().skip(1).collect(), options);
        }
        let (typed, summary) = (words[0].clone(), Some(Bytes(qyard_model::command_line(&words).into_bytes())));
        let name = base_name(&typed);
        let Some(Location { path, is_on_path }) = locate(&typed, options)? else {
            options.changeable.lacks(not_found(&typed))?;
            return Ok(Self { command: words, name, summary, ..Self::default() });
        };
        let mut program = match read_script(&path, &typed)? {
            Some(content) => Self::script(&content, Some(&path), &typed.to_string(), options)?,
            None => Self::default(),
        };
        if program.command.is_empty() {
            // Some programs go by the name that they are called by, so one on PATH keeps it.
            program.command.push(if is_on_path { typed } else { path.clone().into() });
        }
        program.command.extend(words.drain(1..));
        Ok(Self { name, summary, file: Some(path), ..program })
    }

    fn from_standard_input(arguments: Vec<Bytes>, options: &Options) -> Result<Self> {
        let stdin = Path::new("-");
        ensure!(!io::stdin().is_terminal(), Usage("say what to run: a command, a script, or -c 'a shell line'".into()));
        ensure!(
            options.each_line.as_deref() != Some(stdin),
            Usage("standard input cannot be both the script and the lines".into())
        );
        let content = text::read(stdin, "the script", limits::SCRIPT_BYTES)?;
        ensure!(
            !content.trim_ascii().is_empty(),
            Usage("say what to run: there is no command, and standard input is empty".into())
        );
        let mut program = Self::script(&content, None, "standard input", options)?;
        program.command.extend(arguments);
        let is_command = |line: &&[u8]| !line.is_empty() && !line.starts_with(b"#");
        let summary = program
            .script
            .as_ref()
            .and_then(|script| script.lines().map(<[u8]>::trim_ascii).find(is_command))
            .map(Into::into);
        Ok(Self { name: "stdin".into(), summary, ..program })
    }

    /// Leaves the command empty if the kernel can run the file as it is.
    fn script(content: &[u8], path: Option<&Path>, name: &str, options: &Options) -> Result<Self> {
        let script = text::clean(content);
        ensure!(!script.trim_ascii().is_empty(), "{name} is empty");
        let directives = directives::read(&script, name, options.directives.as_deref())?;
        let first_line = script.trim_ascii_start().lines().next().unwrap_or_default();
        let shell = directives.foreign.as_ref().and_then(|foreign| foreign.shell());
        let has_default_shell = shell.is_none() && !first_line.starts_with(b"#!");
        let mut command =
            shell.map_or_else(|| interpreter(first_line, path, name, options), |shell| Ok(vec![shell]))?;
        // A pipe, as from `<(...)`, cannot be read again.
        let place = path.filter(|path| {
            directives.is_empty() && path.is_file() && !path.starts_with("/dev/fd") && *path != Path::new("/dev/stdin")
        });
        let is_clean = matches!(script, Cow::Borrowed(_));
        let is_one_of = |names: &[&str]| {
            let mut words = command.iter().flat_map(|word| word.split_str(" ")).map(|word| base_name(word).to_string());
            words.any(|word| names.contains(&word.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.')))
        };
        let is_read_well =
            is_clean || (is_one_of(&TAKE_WINDOWS_FILES) && !content.contains(&0) && content.contains(&b'\n'));
        let copy = |script: &[u8]| {
            limits::check_size("the script", script.len(), limits::SCRIPT_BYTES).map(|()| Some(script.into()))
        };
        match place {
            Some(path) if is_clean && script.starts_with(b"#!") && machine::may_execute(path) => Ok(Self::default()),
            Some(path) if is_read_well => {
                command.push(path.to_owned().into());
                Ok(Self { command, has_default_shell, ..Self::default() })
            }
            // A shell reads a clean copy, while `$0`, and its twin in bash, still name the original.
            Some(path) if is_one_of(&SHELLS) => {
                let script = script
                    .replace("${BASH_SOURCE[0]", "${0")
                    .replace("${BASH_SOURCE}", "${0}")
                    .replace("$BASH_SOURCE", "${0}");
                command.extend(["-c".into(), qyard_model::SOURCE_COPY.into(), path.to_owned().into()]);
                Ok(Self { command, has_default_shell, script: copy(&script)?, ..Self::default() })
            }
            _ => Ok(Self {
                script_at: Some(command.len()),
                has_default_shell,
                command,
                script: copy(&script)?,
                directives,
                ..Self::default()
            }),
        }
    }
}

/// The start of the command that runs a script: as the kernel reads `#!`, a path and one argument.
fn interpreter(first_line: &[u8], path: Option<&Path>, name: &str, options: &Options) -> Result<Vec<Bytes>> {
    let Some(line) = first_line.strip_prefix(b"#!").map(<[u8]>::trim_ascii).filter(|line| !line.is_empty()) else {
        let extension = path.and_then(Path::extension).and_then(OsStr::to_str).unwrap_or_default().to_ascii_lowercase();
        ensure!(
            !OTHER_LANGUAGES.contains(&extension.as_str()),
            "{name} has no #! line; add one, or put its interpreter before it"
        );
        return Ok(vec![machine::default_shell().into()]);
    };
    let (program, argument) = text::split_interpreter(line);
    let is_by_env = *base_name(&program) == *b"env" && !argument.is_empty() && argument.find_byteset("-= \t").is_none();
    let needed = if is_by_env { &argument } else { &program };
    if !(if needed.contains(&b'/') {
        machine::may_execute(needed.as_path())
    } else {
        on_path(needed, options).is_some()
    }) {
        options.changeable.lacks(format!("cannot run {name}: its #! line names {needed}, which is not there"))?;
    }
    Ok([program, argument].into_iter().filter(|word| !word.is_empty()).collect())
}

struct Location {
    path: PathBuf,
    is_on_path: bool,
}

fn on_path(name: &Bytes, options: &Options) -> Option<PathBuf> {
    let given = options.changeable.env.iter().rev().find_map(|entry| entry.as_bytes().strip_prefix(b"PATH="));
    let folders = given
        .map(|value| OsStr::from_bytes(value).to_owned())
        .or_else(|| std::env::var_os("PATH"))
        .unwrap_or(DEFAULT_PATH.into());
    std::env::split_paths(&folders)
        .map(|folder| folder.join(name.as_path()))
        .find(|path| machine::may_execute(path) && path.is_file())
}

/// A bare name is looked for on PATH, and then here. One with a dot, such as `job.sh`, is looked
/// for here first.
fn locate(typed: &Bytes, options: &Options) -> Result<Option<Location>> {
    ensure!(!typed.is_empty(), Usage("the command is empty".into()));
    let is_bare = !typed.contains(&b'/');
    let from_path = || on_path(typed, options).filter(|_| is_bare).map(|path| Location { path, is_on_path: true });
    if is_bare
        && !typed.contains(&b'.')
        && let Some(found) = from_path()
    {
        return Ok(Some(found));
    }
    let identify = |path: PathBuf| match path.metadata() {
        Ok(found) if is_bare && found.is_dir() => Ok(None),
        Ok(found) => Ok(Some(((found.dev(), found.ino()), path))),
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot run {typed}")),
    };
    let here = identify(typed.as_path().into())?;
    let there =
        options.changeable.chdir.as_ref().map(|folder| identify(folder.join(typed.as_path()))).transpose()?.flatten();
    match (here, there) {
        (Some(here), Some(there)) if here.0 != there.0 => {
            bail!("{typed} is both here and in the --chdir folder; give its full path")
        }
        (Some((_, path)), _) | (_, Some((_, path))) => {
            Ok(Some(Location { path: std::path::absolute(path)?, is_on_path: false }))
        }
        (None, None) => Ok(from_path()),
    }
}

fn not_found(typed: &Bytes) -> String {
    if typed.find_byteset(" |;&<>$=").is_some() {
        format!("there is no program '{typed}'; to run a shell line, put -c before it")
    } else if typed.contains(&b'/') {
        format!("there is no program or script {typed}")
    } else {
        format!("there is no program {typed} on PATH or in this folder; for a shell built-in or function, use -c")
    }
}

/// The file's content if it is a script, as far as directives and the size limit need it.
fn read_script(path: &Path, typed: &Bytes) -> Result<Option<Vec<u8>>> {
    let mut content = Vec::with_capacity(256);
    let opened = File::open(path).and_then(|file| (&file).take(256).read_to_end(&mut content).map(|_| file));
    let file = match opened {
        // A program can be run without being readable. A script cannot, but there is no telling.
        Err(error)
            if error.kind() == io::ErrorKind::PermissionDenied
                && machine::may_execute(path)
                && path.extension().is_none() =>
        {
            return Ok(None);
        }
        file => file.with_context(|| format!("cannot read {typed}"))?,
    };
    if !content.starts_with(b"#!") && !text::is_text(&content) {
        ensure!(
            machine::may_execute(path),
            "{typed} is not executable; run chmod +x {}",
            printable(path.as_os_str().as_bytes())
        );
        return Ok(None);
    }
    file.take(limits::SCRIPT_BYTES as u64).read_to_end(&mut content).with_context(|| format!("cannot read {typed}"))?;
    Ok(Some(content))
}
