//! A shared daemon with users of its own. They exist only in its mount namespace, so none is left behind.
//!
//! In a script, `as alice COMMAND` runs the command as that user, in her home.

use crate::yard::{Yard, program};

const PASSWD: &str = "root:x:0:0::/root:/bin/sh
alice:x:61001:62001::/:/bin/dash
bob:x:61002:62001::/:/bin/bash
carol:x:61003:62002::/:/bin/bash
mary:x:61004:62002::/:/bin/bash
otto:x:61005:62002::/:/bin/bash
";
const GROUP: &str = "root:x:0:\nchem:x:62001:\nchips:x:62002:alice\nstaff:x:62003:mary\n";

/// A command for a job that runs until the test calls `open_gate`.
pub(crate) const GATED: &str = "-c 'until [ -e ../gate ]; do sleep 0.01; done'";

pub(crate) fn lab(options: &str) -> Yard {
    lab_after("", options)
}

/// `preparation` runs in the daemon's namespace. Mary is a manager, and Otto an operator.
pub(crate) fn lab_after(preparation: &str, options: &str) -> Yard {
    let yard = Yard::new();
    yard.write("passwd", PASSWD);
    yard.write("group", GROUP);
    yard.ok(&format!(
        "chmod 755 .; mkdir -m 755 bin; ln {0} bin/qyard || cp {0} bin/qyard; chmod a+rx bin/qyard",
        program()
    ));
    yard.ok(
        "tail -n +2 passwd | while IFS=: read name _ user group _; do install -d -m 700 -o $user -g $group $name; done",
    );
    yard.write_program(
        "bin/as",
        &format!(
            r#"cd {}/$1; ids=$(grep ^$1: ../passwd | cut -d: -f3,4); shift
            HOME=$PWD exec setpriv --reuid ${{ids%:*}} --regid ${{IN_GROUP:-${{ids#*:}}}} --clear-groups "$@""#,
            yard.path("").display()
        ),
    );
    let mounts = "mount --bind passwd /etc/passwd; mount --bind group /etc/group";
    yard.write_program("bin/serve", &format!("set -e; {mounts}\n{preparation}\nexec qyard serve --shared {options}"));
    yard.serve("unshare --mount serve");
    yard.ok("qyard config set managers=@staff operators=otto");
    yard
}
