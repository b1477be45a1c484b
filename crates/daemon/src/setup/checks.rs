//! What a change of the configuration needs of this machine. It looks users up, so it is not for the event loop.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use qyard_host::{accounts, machine, rlimits};
use qyard_model::api::Reconfigured;
use qyard_model::config::{Difference, MapTable, Problem, items};
use qyard_model::{Limits, Measure, printable};

use crate::notices::mail;

/// Only what is new is checked, so that a user who has left blocks no other change.
pub(crate) fn check(result: &mut Reconfigured, is_shared: bool) {
    for Difference { section, key, old, new } in &result.differences {
        let (Some(key), Some(text)) = (key, new) else { continue };
        if let Err(message) = check_one(key, text, old.as_deref().unwrap_or_default()) {
            result.problems.push(Problem::new(section, Some(key), message));
        }
        let is_run_as_root = is_shared && ["prologue", "epilogue", "mail.sendmail"].contains(&key.as_str());
        let warning = is_run_as_root.then(|| open_to_others(Path::new(text))).flatten();
        result.warnings.extend(
            warning.map(|path| format!("root runs {text}, and others than root can change {}", path.display())),
        );
        if !is_shared && ["managers", "operators", "map.mode", "map.users", "map.groups"].contains(&key.as_str()) {
            result.warnings.push(format!("only a shared daemon has a use for {key}; this one admits its owner alone"));
        }
    }
}

fn check_one(key: &str, text: &str, old: &str) -> Result<(), String> {
    let (path, shown) = (Path::new(text), printable(text.as_bytes()));
    let require = |holds: bool, otherwise: String| holds.then_some(()).ok_or(otherwise);
    match key {
        "allow" | "deny" | "managers" | "operators" => {
            items(text).filter(|item| items(old).all(|known| known != *item)).try_for_each(check_person)
        }
        "prologue" | "epilogue" | "shell" | "mail.sendmail" if path.is_absolute() => {
            require(path.is_file() && machine::may_execute(path), format!("{shown} is not a program that can be run"))
        }
        "host.scratch" if path.is_absolute() => require(path.is_dir(), format!("there is no folder {shown}")),
        "mail.password-file" if path.is_absolute() => require(path.is_file(), format!("there is no file {shown}")),
        "map.users" => MapTable::local_names(text)
            .filter(|name| MapTable::local_names(old).all(|known| known != *name))
            .try_for_each(check_person),
        "map.groups" => MapTable::local_names(text).try_for_each(|name| check_person(&format!("@{name}"))),
        "mail.smtp" => mail::check_url(text),
        "nice" => {
            let lowest = machine::lowest_nice();
            require(
                text.parse().map_or(true, |nice: i32| nice >= lowest || nice < -20),
                format!("only root can go below {lowest}"),
            )
        }
        _ => match key.split_once('.').map(|(kind, measure)| (kind, measure.parse())) {
            Some(("max" | "default", Ok(Measure::Limit(limit)))) => {
                let limits = Limits::from_iter(limit.parse(text).ok().map(|value| (limit, value)));
                rlimits::check(&limits).map_err(|refusal| refusal.message)
            }
            _ => Ok(()),
        },
    }
}

fn check_person(item: &str) -> Result<(), String> {
    let shown = printable(item.as_bytes());
    match item.strip_prefix('@') {
        Some(group) if group.is_empty() || accounts::is_group(group) => Ok(()),
        Some(_) => Err(format!("there is no group {}", &shown[1..])),
        None if accounts::user_named(item).is_some() => Ok(()),
        None if accounts::is_group(item) => Err(format!("there is no user {shown}; the group is @{shown}")),
        None => Err(format!("there is no user {shown}")),
    }
}

/// The file, or a folder above it, by which another user could put a program of their own there.
fn open_to_others(path: &Path) -> Option<std::path::PathBuf> {
    let is_open = |path: &&Path| {
        path.metadata().is_ok_and(|found| found.uid() != 0 || (found.mode() & 0o022 != 0 && found.mode() & 0o1000 == 0))
    };
    path.canonicalize().ok()?.ancestors().chain(path.ancestors()).find(is_open).map(Path::to_owned)
}
