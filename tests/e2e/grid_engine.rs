//! Grid Engine's commands. `tests/peers` compares them with the real ones, so this has what that cannot.

use crate::yard::{Yard, until};

#[test]
fn what_nextflow_sends_works() {
    let yard = Yard::with_cpus(3).linked();
    let header = "#!/bin/bash\n#$ -N nf-align_(1)\n#$ -o \"work dir/.command.log\"\n#$ -j y\n#$ -terse\n#$ -notify\n#$ -q batch\n#$ -l h_rt=00:10:00\n";
    let wait = "trap '' USR1; trap 'echo ended; exit 140' TERM INT USR2; echo up $NSLOTS >&2; sleep 600 & wait";
    yard.write("one.run", format!("{header}#$ -pe smp 2\n#$ -l h_rss=100M,mem_free=100M\n{wait}\n"));
    yard.write(
        "many.run",
        format!("{header}#$ -t 1-3\n#$ -l slots=1\n#$ -o /dev/null\n[ $SGE_TASK_ID = 1 ] || sleep 600\n"),
    );
    assert_eq!(yard.ok("qsub -terse one.run; qsub - < many.run"), "1\n2.1-3:1");
    until("a task is done", || {
        yard.ok("qstat -q batch | awk 'NR > 2 { print $1, $5, $NF }' | xargs") == "1 r 2 2 r 2 2 qw 3"
    });
    assert_eq!(yard.show("1")["memory_bytes"], 200 << 20);
    yard.sees("work dir/.command.log", "up");
    yard.ok("qdel 1 2.2 2.3");
    until("all have ended", || yard.ok("qstat").is_empty());
    assert_eq!(yard.read("work dir/.command.log"), "up 2\nended");
}

#[test]
fn the_shell_is_the_one_named_or_else_the_scripts_own() {
    let yard = Yard::with_cpus(1).linked();
    yard.write("job", "#!/bin/cat\necho read by a shell");
    yard.ok("qsub -sync y -o own job; qsub -sync y -o named -S /bin/sh job; qsub -sync y -o direct -b y -shell n echo '$HOME'");
    assert_eq!(
        ["own", "named", "direct"].map(|name| yard.read(name)),
        ["#!/bin/cat\necho read by a shell", "read by a shell", "$HOME"]
    );
}

#[test]
fn a_job_that_exits_with_99_runs_again_with_a_fresh_folder() {
    let yard = Yard::with_cpus(1).linked();
    yard.ok(
        "echo 'echo $RESTARTED $(ls $TMPDIR); touch $TMPDIR/left; [ $RESTARTED = 1 ] || exit 99' | qsub -sync y -o out",
    );
    assert_eq!(yard.read("out"), "0\n1");
    assert_eq!(yard.ok("qacct -j 1 | grep -E '^(failed|exit_status)' | xargs"), "failed 0 exit_status 0");
}

#[test]
fn a_soft_limit_warns_and_a_hard_one_ends() {
    let yard = Yard::with_cpus(1).linked();
    yard.write_program("job", "trap 'echo warned' USR1; while :; do sleep 0.01; done");
    yard.says("qsub -sync y -j y -o out -l s_rt=1,h_rt=2 job", 1, "exited because of signal");
    assert!(yard.read("out").contains("warned") && yard.ok("qacct -j job").contains("failed       37"));
}

#[test]
fn qalter_changes_only_what_it_names() {
    let yard = Yard::with_cpus(2).linked();
    yard.ok("qsub -h -l h_rt=7200,h_vmem=100M -t 1-1000000:2 -b y true; qalter -l s_rt=600 1; qalter -pe smp 2 1");
    let job = yard.show("1");
    assert!(job["time_limit_seconds"] == 7200.0 && job["memory_bytes"] == 200 << 20, "{job}");
    assert_eq!(job["warning"]["seconds_before"], 6600);
    yard.ok("qdel 1.1-1000000:2");
    assert_eq!(yard.standing("1"), "cancelled cancelled");
}

#[test]
fn jobs_and_queues_are_changed() {
    let yard = Yard::with_cpus(2).linked();
    yard.ok("qyard queue create long; qmod -d batch; qsub -N first -soft -l nosuch=1 -hard -b y sleep 600; qsub -N second -b y true");
    assert!(
        yard.ok("qstat -f").contains(" d\n") && yard.ok("qstat -j 1").contains("soft resource_list:         nosuch=1")
    );
    yard.says("qsub -now y -b y true", 1, "could not be scheduled");
    yard.ok("qalter -hold_jid first -pe any 2 -l h_vmem=10M second; qalter 1 -q long");
    assert_eq!(
        (yard.standing("2"), &yard.show("2")["memory_bytes"]),
        ("waiting dependency".into(), &(20 << 20).into())
    );
    yard.reaches("1", "running");
    yard.ok("qmod -rj first");
    until("it runs again", || yard.show("1")["attempt"] == 2);
    yard.ok("qmod -e batch; qdel 'f*'; qyard wait 2");
    yard.says("qsub -ckpt blcr -b y true", 1, "-ckpt is not supported by qyard");
}
