//! `qyard service`, without a running systemd. `tests/guest/run` tries it under a real one.

use crate::yard::{GATED, Yard};

const UNIT: &str = ".config/systemd/user/qyard.service";

/// Notes what it is asked. Files named `absent` and `broken` make systemd and the unit so.
const SYSTEMCTL: &str = r#"#!/bin/bash
case $* in
    --version) echo "systemd ${VERSION:-252} (stand-in)"; exit ;;
    *show*) [ -e absent ] && { echo 'Failed to connect to bus' >&2; exit 1; }; echo Version=252; exit ;;
    *is-failed*) [ -e broken ]; exit ;;
    *restart*) if [ ! -e broken ]; then qyard serve --last-options >/dev/null 2>&1 & fi ;;
    *disable*) qyard daemon stop ;;
esac
echo "$*" >> asked
"#;

/// `qyard service`, with the stand-in.
const SERVICE: &str = "PATH=$PWD/bin:$PATH qyard service";

fn with_stand_in() -> Yard {
    let yard = Yard::new();
    yard.ok("mkdir bin");
    yard.write("systemctl", SYSTEMCTL);
    yard.ok("install systemctl bin");
    yard
}

#[test]
fn a_user_unit_takes_over_from_a_self_started_daemon_and_leaves_the_jobs_alone() {
    let yard = with_stand_in();
    yard.ok(&format!("qyard submit {GATED}"));
    yard.reaches("1", "running");
    let self_started = yard.daemon_pid();

    let printed = yard.ok(&format!("{SERVICE} install --user --print"));
    assert!(!yard.path(".config").exists() && yard.daemon_pid() == self_started);
    yard.says(&format!("{SERVICE} install --user"), 0, "enabled and started qyard.service");
    assert_eq!(yard.read(UNIT), printed);
    assert!(printed.contains(&format!("QYARD_HOME={}\"", yard.home.display())) && !printed.contains("--shared"));
    assert_eq!(yard.read("asked"), "--user daemon-reload\n--user enable qyard.service\n--user restart qyard.service");
    assert_ne!(yard.daemon_pid(), self_started);

    yard.says(&format!("rm asked; {SERVICE} uninstall --user"), 0, "running jobs go on");
    assert_eq!(yard.read("asked"), "--user disable --now qyard.service\n--user daemon-reload");
    yard.says(&format!("{SERVICE} uninstall --user"), 0, "no service is installed");
    yard.open_gate();
    yard.reaches("1", "succeeded");
}

#[test]
fn what_could_not_be_done_is_said() {
    let yard = with_stand_in();
    yard.ok("qyard list; touch absent");
    let self_started = yard.daemon_pid();
    yard.says(&format!("{SERVICE} install --user"), 1, "neither enabled nor started, as systemd does not run");
    assert!(yard.path(UNIT).exists());
    yard.says(&format!("{SERVICE} uninstall --user"), 0, "no daemon was stopped");
    assert!(!yard.path(UNIT).exists() && !yard.path("asked").exists() && yard.daemon_pid() == self_started);

    yard.says(&format!("mv absent broken; {SERVICE} install --user"), 1, "journalctl --user-unit qyard");
    yard.says(&format!("{SERVICE} install --print --user --system"), 2, "cannot be used with");
    for home in [r"$'two\nlines'", r"$'\xff'"] {
        yard.says(&format!("QYARD_HOME={home} {SERVICE} install --print"), 1, "not plain UTF-8 text");
    }
}

#[test]
fn a_subgroup_is_asked_only_of_a_systemd_that_starts_the_daemon_there() {
    let yard = with_stand_in();
    for (version, has_subgroup) in [("253", false), ("254", true), ("257", true), ("258", false), ("odd", false)] {
        let unit = yard.ok(&format!("VERSION={version} {SERVICE} install --print"));
        assert_eq!([unit.contains("\nDelegateSubgroup="), unit.contains("make-way --subgroup")], [has_subgroup; 2]);
    }
}

/// Runs a script where the system's folders are empty ones of its own, and no systemd is in reach.
fn in_private_system(yard: &Yard, script: &str) -> String {
    assert!(yard.run("command -v systemd-analyze").status.success(), "this needs systemd-analyze");
    let folders = "/run /etc/systemd/system /usr/local/bin /var/lib";
    yard.write("script", format!("for f in {folders}; do mount -t tmpfs -o mode=755 tmpfs $f; done\n{script}"));
    yard.ok("unshare --mount --propagation private bash -e script")
}

#[test]
#[ignore = "needs root"]
fn systemd_accepts_both_units_without_a_word() {
    let script = r#"
        mkdir '100% $odd' run; cp "$(command -v qyard)" '100% $odd'
        for QYARD_HOME in '' "$PWD/a \"b\" 'c' \\n %h \$HOME é"; do
            for manager in --system --user; do
                './100% $odd/qyard' service install $manager 2>/dev/null || true
            done
            systemd-analyze verify /etc/systemd/system/qyard.service 2>&1
            XDG_RUNTIME_DIR=$PWD/run systemd-analyze --user verify .config/systemd/user/qyard.service 2>&1
        done"#;
    assert_eq!(in_private_system(&Yard::new(), script), "");
}

#[test]
#[ignore = "needs root"]
fn the_system_unit_runs_a_program_that_only_root_can_change() {
    let script = r#"
        unset QYARD_HOME
        mkdir -m 755 /run/safe /var/lib/qyard; install "$(command -v qyard)" /run/safe
        for change in true 'chown 65534' 'chmod g+w' 'chmod o-x'; do
            for path in /run/safe /run/safe/qyard; do
                $change $path
                /run/safe/qyard service install --print | sed -n 's/^ExecStart=//p'
                chown 0 $path; chmod 755 $path
            done
        done | uniq -c | xargs -L1
        setpriv --reuid 65534 /run/safe/qyard service install --system 2>&1 || true
        chmod 777 /run/safe /usr/local/bin
        /run/safe/qyard service install 2>&1 | grep -o 'copy it to one'
        chmod 755 /usr/local/bin
        (umask 077; /run/safe/qyard service install 2>&1 | grep -o 'neither enabled nor started')
        cmp /run/safe/qyard /usr/local/bin/qyard
        stat -c %a /usr/local/bin/qyard /etc/systemd/system/qyard.service | xargs
        touch /var/lib/qyard/{shared,data}
        qyard service uninstall
        find /var/lib/qyard /etc/systemd/system -type f"#;
    let expected = [
        "2 /run/safe/qyard serve --shared --last-options",
        "6 /usr/local/bin/qyard serve --shared --last-options",
        "qyard: only root can change the system's service; use sudo",
        "copy it to one",
        "neither enabled nor started",
        "755 644",
        "/var/lib/qyard/data",
    ];
    assert_eq!(in_private_system(&Yard::new(), script), expected.join("\n"));
}
