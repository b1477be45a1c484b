//! `#QYARD` lines at the top of a script, and other systems' lines beside them.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Result, anyhow, bail};
use bstr::ByteSlice;
use clap::{CommandFactory, FromArgMatches};
use qyard_dialects::Foreign;
use qyard_model::printable;

use super::options::Options;
use crate::terminal;

const PREFIX: &[u8] = b"#QYARD";

#[derive(Default)]
pub(super) struct Directives {
    /// A later line overrides an earlier one, and any of them the foreign ones.
    pub(super) own: Vec<Options>,
    pub(super) foreign: Option<Foreign>,
}

impl Directives {
    pub(super) fn is_empty(&self) -> bool {
        self.own.is_empty() && self.foreign.is_none()
    }
}

#[derive(clap::Parser)]
#[command(no_binary_name = true, disable_help_flag = true, args_override_self = true)]
struct Directive {
    #[command(flatten)]
    options: Options,
}

/// The options on a line, if it is a directive. `#qyard is neat` is only a comment.
fn options_on(line: &[u8]) -> Option<&[u8]> {
    let (prefix, rest) = line.split_at_checked(PREFIX.len())?;
    let is_directive = if prefix == PREFIX {
        rest.first().is_none_or(u8::is_ascii_whitespace)
    } else {
        rest.trim_ascii().starts_with(b"-")
    };
    (is_directive && prefix.eq_ignore_ascii_case(PREFIX)).then_some(rest)
}

/// They end at the script's first command. `system` is from `--directives`.
pub(super) fn read(script: &[u8], name: &str, system: Option<&str>) -> Result<Directives> {
    let (mut own, mut parser) = (Vec::new(), None);
    let mut lines = (1..).zip(script.lines().map(<[u8]>::trim_ascii));
    for (number, line) in lines.by_ref().take_while(|(_, line)| line.is_empty() || line.starts_with(b"#")) {
        if let Some(text) = options_on(line) {
            let options = parse(parser.get_or_insert_with(Directive::command), text)
                .map_err(|why| anyhow!("{name}, line {number}: {why}"))?;
            if options.changeable.paths().any(|path| path.as_os_str().as_encoded_bytes().contains(&b'$')) {
                bail!("{name}, line {number}: variables are not filled in here; use ~, {{id}}, {{task}} or {{name}}");
            }
            own.push(options);
        }
    }
    // No error: it may be in a here-document for another submission.
    if let Some((number, _)) = lines.find(|(_, line)| options_on(line).is_some()) {
        terminal::say(format_args!(
            "{name}, line {number}: this directive is ignored, as it comes after the first command"
        ));
    }
    let system = system.or(own.iter().rev().find_map(|options| options.directives.as_deref()));
    Ok(Directives { foreign: Foreign::read(script, name, system)?, own })
}

fn parse(parser: &mut clap::Command, text: &[u8]) -> Result<Options, String> {
    let words = shlex::bytes::split(text).ok_or("a quote is not closed")?;
    let matches = parser.try_get_matches_from_mut(words.into_iter().map(OsString::from_vec));
    matches.and_then(|matches| Directive::from_arg_matches(&matches)).map(|directive| directive.options).map_err(
        |error| {
            let message = error.to_string();
            let before_usage =
                message.trim_start_matches("error: ").lines().take_while(|line| !line.starts_with("Usage:"));
            let parts: Vec<&str> =
                before_usage.map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("For more")).collect();
            printable(parts.join("; ").as_bytes()).into_owned()
        },
    )
}
