//! Looking users up through the C library, and acting as them.
//!
//! A look-up may ask a directory server, so it can be slow and can fail for a while.

use std::ffi::CString;
use std::io;

use nix::unistd::{Gid, Group, User, getgrouplist};
use qyard_model::{Account, GroupId, UserId};
use rustix::io::Errno;
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};

/// `None` if there is no such user, which is also how some directories show an outage.
pub fn look_up(user: UserId) -> io::Result<Option<Account>> {
    let Some(found) = User::from_uid(user.0.into())? else { return Ok(None) };
    let named = |id: Gid| Ok((GroupId(id.as_raw()), Group::from_gid(id)?.map_or(id.to_string(), |group| group.name)));
    let groups = getgrouplist(&CString::new(&*found.name)?, found.gid)?.into_iter().map(named);
    Ok(Some(Account {
        user,
        primary_group: GroupId(found.gid.as_raw()),
        groups: groups.collect::<io::Result<_>>()?,
        shell: found.shell.into(),
        name: found.name,
    }))
}

pub fn name_of(user: UserId) -> Option<String> {
    User::from_uid(user.0.into()).ok().flatten().map(|found| found.name)
}

/// The number, if it has no name.
pub fn group_name(group: GroupId) -> String {
    Group::from_gid(group.0.into()).ok().flatten().map_or(group.0.to_string(), |found| found.name)
}

pub fn user_named(name: &str) -> Option<UserId> {
    User::from_name(name).ok().flatten().map(|found| UserId(found.uid.as_raw()))
}

pub fn is_group(name: &str) -> bool {
    Group::from_name(name).is_ok_and(|found| found.is_some())
}

/// Whom a process of root's is to become.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    user: u32,
    group: u32,
    groups: Vec<u32>,
}

/// The same as the kernel takes it, made beforehand for a process that may not allocate.
pub(crate) struct Credentials(rustix::fs::Uid, rustix::fs::Gid, Vec<rustix::fs::Gid>);

impl Identity {
    pub fn new(account: &Account, group: GroupId) -> Self {
        let groups = account.groups.iter().map(|(group, _)| group.0).collect();
        Self { user: account.user.0, group: account.group_for(group).0, groups }
    }

    pub(crate) fn credentials(&self) -> Credentials {
        let gid = rustix::fs::Gid::from_raw;
        Credentials(
            rustix::fs::Uid::from_raw(self.user),
            gid(self.group),
            self.groups.iter().copied().map(gid).collect(),
        )
    }
}

impl Credentials {
    /// For good, and only in a process with one thread.
    pub(crate) fn assume(&self) -> Result<(), Errno> {
        let Self(user, group, ref groups) = *self;
        set_thread_groups(groups)?;
        set_thread_res_gid(group, group, group)?;
        set_thread_res_uid(user, user, user)
    }
}

/// Has root do some work on files with no more than a user's rights. It takes a thread of its own,
/// whose real and saved user stay root, so that the user can neither signal nor trace it.
pub(crate) fn with_rights_of(user: u32, group: u32, work: impl FnOnce() + Send) -> io::Result<()> {
    let as_user = || {
        set_thread_groups(&[])?;
        set_thread_res_gid(None, rustix::fs::Gid::from_raw(group), None)?;
        set_thread_res_uid(None, rustix::fs::Uid::from_raw(user), None)?;
        work();
        Ok(())
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, as_user)?.join().map_err(|_| io::Error::other("it panicked"))?
    })
}

/// A job's process shares its shepherd's memory for a moment after it has become the user. The
/// kernel keeps the user from tracing it then, unless it has been set up for debugging.
pub fn check_users_are_kept_apart() -> io::Result<()> {
    match std::fs::read_to_string("/proc/sys/fs/suid_dumpable").unwrap_or_default().trim() {
        "1" => Err(io::Error::other("with fs.suid_dumpable=1, users could take over the daemon; set it to 0 or 2")),
        _ => Ok(()),
    }
}
