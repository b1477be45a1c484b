//! The settings that there are, for help, for messages and for who may set them.

use super::Section;
use crate::{Measure, Role};

pub struct Key {
    pub name: &'static str,
    pub help: &'static str,
}

macro_rules! keys {
    ($($name:literal => $help:literal,)+) => { &[$(Key { name: $name, help: $help }),+] };
}

const CAPS: &[Key] = keys! {
    "total.SUM" => "limit on all jobs together; SUM is running, jobs, cpus, memory, gpus or resource.NAME",
    "per-user.SUM" => "the same for each user",
    "per-group.SUM" => "the same for each group",
};

const QUEUE: &[Key] = keys! {
    "description" => "what the queue is for",
    "aliases" => "other names for it",
    "priority" => "jobs of a higher queue start first; 0 by default",
    "open" => "false: it takes no jobs",
    "paused" => "true: it starts none",
    "allow" => "only these users and @groups may use it",
    "deny" => "these may not",
    "pipe-only" => "true: it takes jobs only from pipe queues",
    "max.AMOUNT" => "the most for one job: cpus, memory, gpus, time, tasks, resource.NAME or a name of --limit",
    "default.AMOUNT" => "what a job gets that does not ask",
    "pin" => "true: all jobs are pinned",
    "nice" => "the nice value of its jobs",
    "shell" => "for -c and scripts without #!: free (bash), login, or a path",
    "prologue" => "a program to run before each task",
    "epilogue" => "a program to run after it",
    "hook-time" => "how long those two may take; 5m by default",
    "hosts" => "makes it a cluster queue, whose jobs wait until one of these hosts has room; all for any",
    "host-queue" => "the queue of each host in which they then run; batch by default",
    "destinations" => "makes it a pipe, which passes each job to one of these: QUEUE or QUEUE@HOST",
    "method" => "how the pipe picks: in-order (the default), round-robin, least-load or demand",
    "transparent" => "true: the pipe only sorts jobs into this host's queues, and never keeps one",
    "check" => "true: the pipe refuses at entry what no destination would take",
    "stay-wait" => "true: the pipe keeps a job until its start time",
    "retry-every" => "how often the pipe tries again; 1m by default",
    "lifetime" => "when the pipe gives a job up; 7d by default",
    "transfers" => "how many jobs the pipe offers to hosts at once; 16 by default",
    "most-queued" => "least-load skips a host on which this many jobs wait; 2 by default",
    "full-wait" => "how long least-load pauses when all hosts are full; 1s by default",
    "load-age" => "how long least-load goes by the same loads; 1s by default",
    "reserved-transfers" => "of the transfers, those kept for jobs that a host has demanded; 0 by default",
    "destination-wait" => "how long a job waits to be demanded before it is offered again; 1h by default",
    "keep-limit" => "how many jobs that cannot start yet it takes by demand delivery; 0 by default",
    "deliver-wait" => "how long it keeps room for a job that it has demanded; 30s by default",
    "deliver-to" => "makes it a network queue, which takes output to these hosts; see the manual",
};

const COMPLEX: &[Key] = keys! {
    "queues" => "the queues that its limits span",
};

const SITE: &[Key] = keys! {
    "default-queue" => "for jobs that name none; batch by default",
    "managers" => "users and @groups who may configure, and read and change any job",
    "operators" => "those who may steer any job, and open, close, pause and resume queues",
    "keep" => "how long finished jobs are kept; 30d by default",
    "keep-per-user" => "how much output and how many scripts are kept for one user; 5G when shared",
    "host.cpus" => "CPUs to share out",
    "host.memory" => "memory to share out",
    "host.gpus" => "GPUs by index: 0,1 or 0:a100,1:t4 or none",
    "host.resource.NAME" => "how many there are of something countable",
    "host.classes" => "the classes that this host belongs to",
    "alias.NAME" => "what another site's resource or class means: cpus, memory, gpus, time, resource.NAME, class.NAME or none",
    "host.scratch" => "where scratch folders are made; /var/tmp by default",
    "host.listen" => "ADDRESS:PORT on which it listens for other hosts, once it is in a cluster",
    "cluster.resource.NAME" => "how many there are of something that jobs on all hosts share, such as licences",
    "cluster.certificate-life" => "how long the certificates that the head issues are valid; 365d by default",
    "machine-group" => "hosts whose loads the first of them collects, for demand delivery",
    "map.mode" => "how users of other hosts become local ones: name (the default), id or table",
    "map.users" => "NAME@HOST:LOCAL entries, which come before the mode; * for any host",
    "map.groups" => "the same for groups",
    "mail.sendmail" => "the program that sends mail; /usr/sbin/sendmail by default",
    "mail.smtp" => "a server to use instead: smtp://HOST[:PORT], with ?tls=required for STARTTLS, or smtps://HOST",
    "mail.user" => "the name to log in there with",
    "mail.password-file" => "a file that holds its password",
    "mail.from" => "the sender's address",
    "mail.domain" => "what follows @ for a plain user name; this host by default",
};

impl Key {
    pub fn of(section: &Section) -> impl Iterator<Item = &'static Self> + use<> {
        let own = match section {
            Section::Queue(_) => QUEUE,
            Section::Complex(_) => COMPLEX,
            Section::Site => SITE,
        };
        own.iter().chain(CAPS)
    }

    /// The key that a mistyped one most resembles.
    pub(super) fn nearest(section: &Section, typed: &str) -> Option<String> {
        let spelled_out = Self::of(section).flat_map(|key| match key.name.split_once('.') {
            Some((start, "SUM")) => Measure::all().filter(Measure::adds_up).map(|it| format!("{start}.{it}")).collect(),
            Some((start, "AMOUNT")) => {
                Measure::all().filter(Measure::is_of_one_job).map(|it| format!("{start}.{it}")).collect()
            }
            _ => vec![key.name.to_owned()],
        });
        let likeness = |key: String| (strsim::sorensen_dice(&key, typed), key);
        spelled_out
            .map(likeness)
            .filter(|(like, _)| *like > 0.45)
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, key)| key)
    }
}

pub fn is_list(key: &str) -> bool {
    ["aliases", "allow", "deny", "destinations", "queues", "managers", "operators", "host.classes", "host.gpus"]
        .contains(&key)
        || ["hosts", "deliver-to", "machine-group", "map.users", "map.groups"].contains(&key)
}

pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// Whoever names a program or a file for the daemon to use can act as its owner, or as any user.
pub fn role_to_set(key: &str) -> Role {
    match key {
        "open" | "paused" => Role::Operator,
        "prologue" | "epilogue" | "shell" | "host.scratch" => Role::Owner,
        "mail.sendmail" | "mail.smtp" | "mail.user" | "mail.password-file" => Role::Owner,
        "host.listen" | "cluster.certificate-life" | "map.mode" | "map.users" | "map.groups" => Role::Owner,
        _ => Role::Manager,
    }
}

/// `Per_User.Running` is `per-user.running`. A resource's name stays as it is.
pub(super) fn tidy(key: &str) -> String {
    const RESOURCE: &str = "resource.";
    let key = key.trim();
    let name_at = key.to_ascii_lowercase().find(RESOURCE).map_or(key.len(), |at| at + RESOURCE.len());
    key[..name_at].to_ascii_lowercase().replace('_', "-") + &key[name_at..]
}
