//! Keeping a group's processes from opening some character devices.

use std::io;
use std::path::Path;

use super::{bpf, read, set};
use crate::Doing;

/// The devices are given by major and minor number. All others stay as they were.
pub(super) fn raise(group: &Path, is_v2: bool, denied: &[(u32, u32)]) -> io::Result<()> {
    if is_v2 {
        return bpf::deny_devices(group, denied).doing("fence the devices of", group);
    }
    denied.iter().try_for_each(|(major, minor)| set(group, "devices.deny", format_args!("c {major}:{minor} rwm")))?;
    // In a container the group has a list of what is allowed, from which a denial takes no wildcard.
    let allowed = read(group.join("devices.list"));
    match allowed.lines().find(|rule| denied.iter().any(|device| opens(rule, *device))) {
        Some(rule) => {
            Err(io::Error::other(format!("it inherits the rule {rule}"))).doing("fence the devices of", group)
        }
        None => Ok(()),
    }
}

/// Whether a rule such as `c 195:* rwm` lets the device be opened.
fn opens(rule: &str, (major, minor): (u32, u32)) -> bool {
    let covers = |word: &str, number| word == "*" || word.parse() == Ok(number);
    matches!(
        rule.split([' ', ':']).collect::<Vec<_>>()[..],
        ["c", majors, minors, access] if covers(majors, major) && covers(minors, minor) && access != "m"
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_wildcard_that_would_undo_a_denial_is_seen() {
        let rules = ["c 195:* rwm", "c *:* r", "c 195:1 rw", "c 195:0 rw", "c *:* m", "b 195:1 rwm", "a *:* rwm", ""];
        assert_eq!(
            rules.map(|rule| super::opens(rule, (195, 1))),
            [true, true, true, false, false, false, false, false]
        );
    }
}
