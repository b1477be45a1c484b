//! `config`, and what `queue` and `complex` have in common with it.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use qyard_client::Client;
use qyard_model::api::{Reconfiguration, Reconfigured};
use qyard_model::config::{Edit, Key, Section};
use qyard_model::units::counted;
use qyard_model::{limits, printable};

use crate::config_file::{self, ConfigFile};
use crate::{ExitStatus, SUCCESS, terminal, text};
use qyard_frontend::Session;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Print the whole configuration as TOML
    #[command(visible_alias = "show")]
    Export {
        /// Print it as JSON
        #[arg(long)]
        json: bool,
    },
    /// Replace the whole configuration by a file's, or change nothing if that has a mistake
    Apply {
        /// A file as `export` prints it; - for standard input
        file: PathBuf,
        #[command(flatten)]
        manner: Manner,
    },
    /// Change settings of the whole host
    #[command(after_help = keys_help(Section::Site))]
    Set(Settings),
    /// Put settings of the whole host back to their defaults
    Unset(Keys),
}

#[derive(clap::Args)]
pub(crate) struct Manner {
    /// Check it and show the difference, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the difference and any problems as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(crate) struct Settings {
    /// KEY+=ITEM and KEY-=ITEM add to a list and take from it
    #[arg(value_name = "KEY=VALUE", value_parser = setting)]
    pub(super) edits: Vec<Edit>,
    #[command(flatten)]
    pub(super) manner: Manner,
}

#[derive(clap::Args)]
pub(crate) struct Keys {
    #[arg(value_name = "KEY", required = true)]
    keys: Vec<String>,
    #[command(flatten)]
    manner: Manner,
}

fn setting(text: &str) -> Result<Edit> {
    let (key, value) = text.split_once('=').ok_or_else(|| anyhow!("write KEY=VALUE; --help lists the keys"))?;
    Ok(match (key.strip_suffix('+'), key.strip_suffix('-')) {
        (Some(key), _) => Edit::Add(key.into(), value.into()),
        (_, Some(key)) => Edit::Remove(key.into(), value.into()),
        _ => Edit::Set(key.into(), value.into()),
    })
}

pub(super) fn keys_help(section: Section) -> String {
    let keys: String = Key::of(&section).map(|key| format!("\n  {:<20} {}", key.name, key.help)).collect();
    format!("Keys (a list has commas between its items, and a limit of none is no limit):{keys}")
}

pub(crate) fn main(command: Command) -> Result<ExitStatus> {
    match command {
        Command::Export { json } => {
            let document = Session::new()?.ask(Client::config)?;
            if json {
                terminal::print_json(&document)
            } else {
                io::stdout().write_all(config_file::write(&document).as_bytes())
            }?;
            Ok(SUCCESS)
        }
        Command::Apply { file, manner } => apply(&file, &manner),
        Command::Set(settings) => settings.apply_to(Section::Site),
        Command::Unset(keys) => keys.unset_in(Section::Site),
    }
}

impl Settings {
    pub(super) fn apply_to(self, section: Section) -> Result<ExitStatus> {
        anyhow::ensure!(
            !self.edits.is_empty(),
            crate::Usage("say what to set, as KEY=VALUE; --help lists the keys".into())
        );
        self.manner.edit(self.edits.into_iter().map(|edit| (section.clone(), edit)))
    }

    pub(super) fn create(self, section: Section) -> Result<ExitStatus> {
        self.manner.edit([Edit::Create].into_iter().chain(self.edits).map(|edit| (section.clone(), edit)))
    }
}

impl Keys {
    pub(super) fn unset_in(self, section: Section) -> Result<ExitStatus> {
        self.manner.edit(self.keys.into_iter().map(|key| (section.clone(), Edit::Unset(key))))
    }
}

impl Manner {
    pub(super) fn edit(&self, edits: impl Iterator<Item = (Section, Edit)>) -> Result<ExitStatus> {
        let (mut session, mut edits) = (Session::new()?, Vec::from_iter(edits));
        for (section, _) in &mut edits {
            if let Section::Queue(name) = section {
                let mut queue = Some(std::mem::take(name));
                session.follow(&mut queue)?;
                *name = queue.unwrap_or_default();
            }
        }
        let request = Reconfiguration { replace: None, edits, dry_run: self.dry_run };
        let result = session.once(|client| client.reconfigure(&request))?;
        self.report(&result, result.problems.iter().map(ToString::to_string).collect())
    }

    fn report(&self, result: &Reconfigured, problems: Vec<String>) -> Result<ExitStatus> {
        problems.iter().for_each(terminal::say);
        if self.json {
            terminal::print_json(result)?;
        }
        if !problems.is_empty() {
            terminal::say(format_args!("{}, so nothing was changed", counted(problems.len() as u64, "problem")));
            return Ok(1);
        }
        result.warnings.iter().for_each(terminal::say);
        let mut out = io::stdout().lock();
        result.differences.iter().filter(|_| !self.json).try_for_each(|difference| writeln!(out, "{difference}"))?;
        if result.differences.is_empty() {
            terminal::say("it is so already");
        } else if self.dry_run {
            terminal::say("this was a dry run, so nothing was changed");
        }
        Ok(SUCCESS)
    }
}

fn apply(path: &Path, manner: &Manner) -> Result<ExitStatus> {
    let (content, name) = (text::read(path, "the configuration", limits::CONFIG_BYTES)?, text::name_of(path));
    let content =
        String::from_utf8(text::clean(&content).into()).map_err(|_| anyhow!("{name} is not text in UTF-8"))?;
    let placed = |(line, message): (usize, String)| match line {
        0 => format!("{name}: {message}"),
        _ => format!("{name}, line {line}: {}", printable(message.as_bytes())),
    };
    let file = ConfigFile::parse(&content).map_err(|mistake| anyhow!(placed(mistake)))?;
    let mut mistakes = file.mistakes.clone();
    // More likely the wrong file than a wish to delete every queue.
    mistakes.extend(
        file.document.queues.is_empty().then(|| (0, "it has no queue; a line [queues.batch] makes one".into())),
    );
    let dry_run = manner.dry_run || !mistakes.is_empty();
    let request = Reconfiguration { replace: Some(file.document.clone()), edits: Vec::new(), dry_run };
    let result = Session::new()?.ask(|client| client.reconfigure(&request))?;
    mistakes.extend(result.problems.iter().map(|problem| (file.line_of(problem).unwrap_or(0), problem.to_string())));
    mistakes.sort();
    manner.report(&result, mistakes.into_iter().map(placed).collect())
}
