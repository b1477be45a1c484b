//! Reading users' scripts, lists and configurations, however they were saved.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use bstr::ByteSlice;
use encoding_rs::{Encoding, UTF_8};
use qyard_model::{Bytes, limits, printable};

pub fn name_of(path: &Path) -> Cow<'_, str> {
    if path == Path::new("-") { "standard input".into() } else { printable(path.as_os_str().as_bytes()) }
}

/// `-` is standard input. Reads no more than it takes to see that the limit is passed.
pub fn read(path: &Path, what: &str, limit: usize) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    let mut read = |source: &mut dyn Read| source.take(limit as u64 + 1).read_to_end(&mut content);
    let result = if path == Path::new("-") {
        read(&mut io::stdin())
    } else {
        File::open(path).and_then(|mut file| read(&mut file))
    };
    result.with_context(|| format!("cannot read {}", name_of(path)))?;
    limits::check_size(what, content.len(), limit)?;
    Ok(content)
}

/// Without a byte order mark, and with Unix line ends. Borrowed if it was clean already.
pub fn clean(content: &[u8]) -> Cow<'_, [u8]> {
    let text: Cow<[u8]> = match Encoding::for_bom(content) {
        None => content.into(),
        Some((encoding, mark)) if encoding == UTF_8 => content[mark..].to_vec().into(),
        Some((encoding, _)) => encoding.decode(content).0.into_owned().into_bytes().into(),
    };
    match (text.contains(&b'\r'), text.contains(&b'\n')) {
        // A script with an archive appended is not text, and no byte of it may change.
        _ if text.contains(&0) => text,
        (true, true) if text.contains_str("\r\n") => text.replace("\r\n", "\n").into(),
        (true, false) => text.replace("\r", "\n").into(),
        _ => text,
    }
}

pub fn is_text(start: &[u8]) -> bool {
    !start.contains(&0) || Encoding::for_bom(start).is_some()
}

/// What follows `#!`, as the kernel reads it: a path, and one argument or none.
pub fn split_interpreter(line: &[u8]) -> (Bytes, Bytes) {
    let (program, argument) = line.split_at(line.find_byteset(" \t").unwrap_or(line.len()));
    (program.into(), argument.trim_ascii().into())
}
