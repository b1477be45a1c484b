//! The little of `sacctmgr` and `sshare` that workflow tools ask. Any account will do for a job, so there are
//! no users or accounts to list, as on a Slurm that enforces none. Tools then leave out their checks.

use anyhow::{Result, bail};
use qyard_frontend::Session;
use qyard_model::Bytes;

use super::sheet::{LAYOUT, Sheet};
use super::{CLUSTER, COMMON};
use crate::options::{Given, Syntax, Table, Unsupported, acts};
use crate::{ExitStatus, print};

const SACCTMGR: Table = Table(
    Syntax::Mixed,
    &[&[acts("-s --associations", "of which there are none"), acts("-h --help", "show this")], LAYOUT, COMMON],
);

const SSHARE: Table = Table(
    Syntax::Mixed,
    &[
        &[
            acts("-U --Users -a --all", "there are no lines in any case"),
            acts("-u --users NAME", "the same"),
            acts("-o --format FIELDS", "such as account%30,user"),
            acts("-h --noheader", "no titles"),
        ],
        LAYOUT,
        COMMON,
    ],
);

/// With their values for the one cluster, and the one quality of service.
const FIELDS: [(&str, i32, &str); 12] = [
    ("Account", 10, ""),
    ("User", 10, ""),
    ("DefaultAccount", 10, ""),
    ("Cluster", 10, CLUSTER),
    ("Partition", 10, ""),
    ("QOS", 20, "normal"),
    ("Name", 10, "normal"),
    ("RawShares", 10, ""),
    ("NormShares", 11, ""),
    ("RawUsage", 11, ""),
    ("EffectvUsage", 13, ""),
    ("FairShare", 10, ""),
];

fn show(given: &Given, fields: &str, has_a_line: bool) -> Result<ExitStatus> {
    let (sheet, values) = Sheet::new(given, fields, &FIELDS)?;
    Session::brief()?.ask(|client| client.status())?;
    let mut text = sheet.header(given);
    if has_a_line {
        sheet.add(&mut text, values.into_iter().map(Into::into));
    }
    print(text)
}

pub(super) fn sacctmgr(words: Vec<Bytes>) -> Result<ExitStatus> {
    let given = super::parse(
        SACCTMGR,
        "sacctmgr [OPTION...] show user|account|association|cluster|qos [format=FIELDS]",
        &words,
    )?;
    let words: Vec<String> = given.operands.iter().map(|word| word.to_string().to_ascii_lowercase()).collect();
    let is = |at: usize, whole: &str| words.get(at).is_some_and(|word| word.len() > 2 && whole.starts_with(word));
    let (usual, has_a_line) = match () {
        () if !(is(0, "show") || is(0, "list")) => {
            bail!(Unsupported("changing accounts".into(), "a job may name any account"))
        }
        () if is(1, "users") => ("user,defaultaccount", false),
        () if is(1, "accounts") => ("account", false),
        () if is(1, "associations") => ("cluster,account,user,partition,qos", false),
        () if is(1, "clusters") => ("cluster", true),
        () if is(1, "qos") => ("name", true),
        () => bail!(Unsupported(words.join(" "), "it shows only users, accounts, associations, clusters and qos")),
    };
    let (formats, conditions): (Vec<_>, Vec<_>) = words[2..].iter().partition(|word| word.starts_with("format="));
    let is_picked = conditions
        .iter()
        .all(|word| ["where", CLUSTER, "normal"].contains(&word.rsplit('=').next().unwrap_or_default()));
    show(&given, formats.last().map_or(usual, |format| &format["format=".len()..]), has_a_line && is_picked)
}

pub(super) fn sshare(words: Vec<Bytes>) -> Result<ExitStatus> {
    let given = super::parse(SSHARE, "sshare [OPTION...]", &words)?;
    super::no_operands(&given)?;
    let usual = "account%-20,user,rawshares,normshares,rawusage,effectvusage,fairshare";
    show(&given, &given.text("format").unwrap_or(usual.into()), false)
}
