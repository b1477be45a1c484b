use crate::yard::{GATED, Yard};

const FILE: &str = r#"default-queue = "all.q"
host.cpus = 3
host.resource."v1.2" = 2

[queues."all.q"]
aliases = ["main"]
description = 'says "hi" \ there'
max.time = "12:00:00"
per-user.gpus = "0.5"

[queues.auto]
check = true
destinations = ["main"]

[complexes.every]
queues = ["all.q"]
total.running = 2
"#;

#[test]
fn what_is_applied_is_exported_and_needs_no_restart() {
    let yard = Yard::with_cpus(1);
    yard.write("site.toml", FILE);
    let (pid, before) = (yard.daemon_pid(), yard.ok("qyard config export"));
    let difference = yard.ok("qyard config apply site.toml --dry-run");
    for line in ["~ host.cpus = 3 (was 1)", "- queue batch", "+ queue all.q: max.time = 12:00:00", "+ complex every"] {
        assert!(difference.lines().any(|printed| printed == line), "{difference}");
    }
    assert_eq!(yard.ok("qyard config export"), before);
    assert_eq!(yard.ok("qyard config apply site.toml"), difference);
    assert_eq!(yard.ok("qyard config export"), FILE.trim_end());
    assert_eq!(yard.ok("qyard run -q auto --cpus 3 --resource v1.2=2 printenv QYARD_QUEUE"), "all.q");
    assert_eq!(yard.daemon_pid(), pid);
    yard.says("qyard config export | qyard config apply -", 0, "it is so already");
}

#[test]
fn a_file_reads_the_same_however_it_was_saved_or_laid_out() {
    let yard = Yard::new();
    yard.write("windows.toml", format!("\u{feff}{}", FILE.trim_end().replace('\n', "\r\n\r\n")));
    let tables = FILE.replace(
        "max.time = \"12:00:00\"\nper-user.gpus = \"0.5\"",
        "Per_User = { gpus = 0.5 }\n[queues.\"all.q\".max]\ntime = 12:00:00",
    );
    yard.write("tables.toml", tables);
    for file in ["windows.toml", "tables.toml"] {
        assert_eq!(yard.ok(&format!("qyard config apply {file} >/dev/null; qyard config export")), FILE.trim_end());
    }
}

#[test]
fn every_mistake_is_told_with_its_line_and_nothing_changes() {
    let yard = Yard::new();
    yard.ok(&format!("qyard submit {GATED}"));
    let file = "keep = 30\nmanagers = [\"no-such-user\"]\n\n[queues.a]\nmax.memry = \"1G\"\nnice = 40\nprologue = \"/no/such\"\n\
                open = [[1]]\n\n[queues.p]\ndestinations = [\"b\"]\n[queues.\"bad name\"]\n";
    yard.write("bad.toml", file);
    let said = String::from_utf8(yard.run("qyard config apply bad.toml").stderr).unwrap();
    let expected = [
        (1, "no unit"),
        (2, "no user"),
        (5, "max.memory?"),
        (6, "-20 to 19"),
        (7, "not a program"),
        (8, "takes text"),
        (11, "it names b"),
        (12, "a name has"),
    ];
    for (line, words) in expected {
        assert!(
            said.lines().any(|told| told.contains(&format!("bad.toml, line {line}: ")) && told.contains(words)),
            "{line}: {said}"
        );
    }
    yard.says("echo '[queues.a]' | qyard config apply -", 1, "queue batch: it cannot be deleted");
    yard.says("printf '[queues.batch]\\nmax.time = 2h' | qyard config apply -", 1, "line 2");
    yard.says("qyard config apply /dev/null", 1, "it has no queue");
    yard.says("head -c 5M /dev/zero | qyard config apply -", 1, "over the limit");
    yard.says("printf 'a = %s' $(printf '[%.0s' {1..100000}) | qyard config apply -", 1, "line 1");
    assert_eq!(yard.ok("qyard config export"), "[queues.batch]");
}

#[test]
fn options_of_serve_lie_over_the_configuration_until_the_next_serve() {
    let yard = Yard::new();
    let cpus = || yard.json("qyard daemon status --json")["cpus"].clone();
    yard.ok("qyard config set host.cpus=5; qyard daemon stop");
    yard.serve("qyard serve --cpus 6 --class fast");
    yard.ok("qyard queue create other; qyard daemon stop; qyard run --class fast true");
    assert_eq!(cpus(), 6);
    yard.ok("qyard daemon stop");
    yard.serve("qyard serve");
    assert_eq!(yard.ok("qyard config export"), "host.cpus = 5\n\n[queues.batch]\n\n[queues.other]");
    yard.ok("qyard daemon stop");
    yard.serve("qyard serve --cpus 7");
    yard.ok("qyard config export | qyard config apply -; qyard daemon stop");
    yard.serve("qyard serve");
    assert_eq!(cpus(), 7);
}

#[test]
fn a_damaged_configuration_starts_nothing_until_it_is_given_again() {
    let yard = Yard::new();
    yard.ok("qyard queue create z paused=true; qyard submit -q z printenv QYARD_QUEUE; qyard daemon stop");
    yard.edit_store("UPDATE meta SET value = '{' WHERE key = 'config'");
    assert_eq!(yard.blocker("1"), "queue");
    assert_eq!(yard.ok("(qyard queue create a; qyard queue create z) >/dev/null; qyard logs 1 -f"), "z");
}

#[test]
fn what_is_allowed_but_likely_a_slip_gets_a_warning() {
    let yard = Yard::new();
    yard.says("qyard config set per-user.resource.matlb=1", 0, "no host.resource.matlb");
    yard.says("qyard queue create a default.gpus=500", 0, "more than this host has");
    yard.says("qyard queue delete batch", 0, "no default-queue");
    yard.says("qyard config set max.time=1d", 1, "a setting of a queue");
}
