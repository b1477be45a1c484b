//! Writing another system's commands into a folder. Each is a `#!` line that leads to this program.

use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bstr::ByteSlice;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use qyard_dialects::Dialect;
use qyard_model::Bytes;

use crate::{ExitStatus, SUCCESS, terminal};

const SIGNATURE: &[u8] = b"# Written by `qyard links`.\n";
/// Kernels before 5.1 read no more of a `#!` line.
const LONGEST_LINE: usize = 127;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A folder that is, or will be, on your PATH; it is made if need be
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Whose commands
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(Dialect::ALL.map(|dialect| dialect.name)).try_map(|name| Dialect::named(&name)))]
    #[arg(required = true)]
    dialect: &'static Dialect,
}

fn content(program: &Path, argument: &str) -> Result<Vec<u8>> {
    let program = program.as_os_str().as_bytes();
    let line = [b"#!", program, b" ", argument.as_bytes(), b"\n"].concat();
    if line.len() <= LONGEST_LINE && !program.iter().any(u8::is_ascii_whitespace) {
        return Ok([&line, SIGNATURE].concat());
    }
    let exec = [b"exec ", &*shlex::bytes::try_quote(program)?, b" ", argument.as_bytes(), b" \"$0\" \"$@\"\n"].concat();
    Ok([b"#!/bin/sh\n", SIGNATURE, &exec].concat())
}

pub(crate) fn main(Args { folder, dialect }: Args) -> Result<ExitStatus> {
    let (program, folder) = (qyard_host::background::own_program()?, std::path::absolute(folder)?);
    let shown = Bytes::from(folder.clone());
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {shown}"))?;
    for name in dialect.commands() {
        let is_ours = |path: &Path| {
            path.is_file()
                && qyard_frontend::text::read(path, "it", 16 << 10).is_ok_and(|text| text.contains_str(SIGNATURE))
        };
        let path = folder.join(name);
        ensure!(
            path.symlink_metadata().is_err() || is_ours(&path),
            "{shown} has a {name} that is not qyard's; name another folder"
        );
    }
    for name in dialect.commands() {
        // Put in place whole, as the one that is there may be starting just now.
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&folder)?;
            file.write_all(&content(&program, &dialect.argument(name))?)?;
            file.as_file().set_permissions(fs::Permissions::from_mode(0o755))?;
            anyhow::Ok(file.into_temp_path().persist(folder.join(name))?)
        };
        write().with_context(|| format!("cannot write {name} into {shown}"))?;
    }
    terminal::say(format_args!("wrote {} into {shown}", dialect.commands().collect::<Vec<_>>().join(", ")));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let has_it = |other: &PathBuf| dialect.commands().any(|name| other.join(name).exists());
    if std::env::split_paths(&path).find(has_it).and_then(|first| first.canonicalize().ok())
        != folder.canonicalize().ok()
    {
        let quoted = qyard_model::command_line(&[shown]);
        terminal::say(format_args!("to use them: export PATH={quoted}:\"$PATH\""));
    }
    Ok(SUCCESS)
}
