//! The little of `sacctmgr` and `sshare` that workflow tools ask. Any account will do for a job, so a
//! user's accounts are their own name and those that they have lately used.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use qyard_frontend::Session;
use qyard_model::api::{RecordQuery, Selection};
use qyard_model::{Bytes, Time};

use super::sheet::{LAYOUT, Sheet};
use super::{CLUSTER, COMMON};
use crate::options::{Given, Syntax, Table, Unsupported, acts};
use crate::records::{self, RecordExt};
use crate::submission::user_name;
use crate::{ExitStatus, print};

const LATELY: std::time::Duration = std::time::Duration::from_secs(24 * 3600);

const SACCTMGR: Table = Table(
    Syntax::Mixed,
    &[&[acts("-s --associations", "which are always shown"), acts("-h --help", "show this")], LAYOUT, COMMON],
);

const SSHARE: Table = Table(
    Syntax::Mixed,
    &[
        &[
            acts("-U --Users", "only users' lines, which are all that there are"),
            acts("-u --users NAME", "this user's, and not yours"),
            acts("-o --format FIELDS", "such as account%30,user"),
            acts("-h --noheader", "no titles"),
        ],
        LAYOUT,
        COMMON,
    ],
);

struct Association {
    user: String,
    account: String,
}

type Field = (&'static str, i32, fn(&Association) -> String);

const FIELDS: [Field; 8] = [
    ("Account", 10, |it| it.account.clone()),
    ("User", 10, |it| it.user.clone()),
    ("DefaultAccount", 10, |it| it.user.clone()),
    ("Cluster", 10, |_| CLUSTER.into()),
    ("Partition", 10, |_| String::new()),
    ("QOS", 20, |_| "normal".into()),
    ("Name", 10, |_| "normal".into()),
    ("RawShares", 10, |_| "1".into()),
];

fn show(given: &Given, user: Option<String>, fields: &str, is_of_accounts: bool) -> Result<ExitStatus> {
    let (sheet, values) = Sheet::new(given, fields, &FIELDS)?;
    let user = user.unwrap_or_else(user_name);
    let jobs = Selection { user: Some(user.clone()), ..Selection::default() };
    let query = RecordQuery { jobs, ended_since: Some(Time::now() - LATELY), details: true, steps: false };
    let own = || BTreeSet::from([user.clone()]);
    let accounts = records::fold(&mut Session::new()?, query, own, |all, job| {
        all.extend(job.tag("account").map(Bytes::to_string))
    })?;
    let mut text = sheet.header(given);
    for account in accounts.into_iter().take(if is_of_accounts { usize::MAX } else { 1 }) {
        let association = Association { user: user.clone(), account };
        sheet.add(&mut text, values.iter().map(|value| value(&association)));
    }
    print(text)
}

pub(super) fn sacctmgr(words: Vec<Bytes>) -> Result<ExitStatus> {
    let given = super::parse(
        SACCTMGR,
        "sacctmgr [OPTION...] show user|account|association|cluster|qos [USER] [format=FIELDS]",
        &words,
    )?;
    let words: Vec<String> = given.operands.iter().map(Bytes::to_string).collect();
    let is = |at: usize, whole: &str| {
        words.get(at).is_some_and(|word| word.len() > 2 && whole.starts_with(&word.to_ascii_lowercase()))
    };
    let (usual, is_of_accounts) = match () {
        () if !(is(0, "show") || is(0, "list")) => {
            bail!(Unsupported("changing accounts".into(), "a job may name any account"))
        }
        () if is(1, "users") => ("user,account", true),
        () if is(1, "accounts") => ("account", true),
        () if is(1, "associations") => ("cluster,account,user,partition,qos", true),
        () if is(1, "clusters") => ("cluster", false),
        () if is(1, "qos") => ("name", false),
        () => bail!(Unsupported(words.join(" "), "it shows only users, accounts, associations, clusters and qos")),
    };
    let (mut user, mut fields) = (None, usual);
    for word in &words[2..] {
        match word
            .split_once('=')
            .map_or((word.to_ascii_lowercase(), None), |(key, value)| (key.to_ascii_lowercase(), Some(value)))
        {
            (key, Some(value)) if key == "format" => fields = value,
            (key, Some(value)) if is(1, "users") && key.starts_with("name") || key.starts_with("user") => {
                user = Some(value.into())
            }
            (key, None) if ["where", "withassoc"].contains(&key.as_str()) => {}
            (_, None) if is(1, "users") => user = Some(word.clone()),
            _ => bail!(Unsupported(word.clone(), "it picks only by user")),
        }
    }
    show(&given, user, fields, is_of_accounts)
}

pub(super) fn sshare(words: Vec<Bytes>) -> Result<ExitStatus> {
    let given = super::parse(SSHARE, "sshare [OPTION...]", &words)?;
    super::no_operands(&given)?;
    show(&given, given.text("users"), &given.text("format").unwrap_or("account%-20,user,rawshares".into()), true)
}
