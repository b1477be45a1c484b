//! Slurm's commands. `tests/peers` compares them with the real ones, so this has what that cannot.

use rustix::process::Signal;

use crate::hosts::Hosts;
use crate::lab::lab;
use crate::yard::{Yard, kill, signal, until};

const GATED: &str = "--wrap 'until [ -e gate ]; do sleep 0.01; done'";

#[test]
fn links_are_written_over_nothing_but_their_own() {
    let yard = Yard::new();
    yard.says("qyard links 'my tools' --dialect slurm", 0, "export PATH='");
    yard.says("qyard links bin --dialect slurm; qyard links bin --dialect SLURM", 0, "wrote sbatch, srun");
    yard.says("echo mine > bin/qstat; qyard links bin --dialect grid-engine", 1, "has a qstat that is not qyard's");
    assert!(yard.read("bin/qstat") == "mine" && !yard.path("bin/qsub").exists());
    // No `#!` line can name this path.
    assert_eq!(
        yard.ok("cp $(command -v qyard) 'my tools'; 'my tools/qyard' links odd --dialect slurm; odd/srun echo 'a  b'"),
        "a  b"
    );
}

#[test]
fn what_nextflow_sends_works() {
    let yard = Yard::with_cpus(2).linked();
    let header = "#!/bin/bash\n#SBATCH -J nf-align_(1)\n#SBATCH -o \"work dir/.command.log\"\n#SBATCH --no-requeue\n#SBATCH --signal B:USR2@30\n#SBATCH -c 1\n#SBATCH -p batch\n#SBATCH -A lab\n";
    let wait = "trap 'echo ended; exit 143' TERM INT USR2; echo up >&2; sleep 600 & wait";
    yard.write("one.run", format!("{header}#SBATCH -t 00:10:00\n#SBATCH --mem 100M\n{wait}\n"));
    yard.write("many.run", format!("{header}#SBATCH --array 0-2\n#SBATCH --mem-per-cpu 100M\n#SBATCH -o /dev/null\n[ $SLURM_ARRAY_TASK_ID = 0 ] || sleep 600\n"));
    assert_eq!(yard.ok("sbatch one.run; sbatch < many.run"), "Submitted batch job 1\nSubmitted batch job 2");
    let status = "squeue --noheader -o '%i %t' -t all";
    until("a task is done", || yard.ok(&format!("{status} -p batch -u $(id -u)")) == "2_0 CD\n2_2 PD\n1 R\n2_1 R");
    yard.sees("work dir/.command.log", "up");
    yard.ok("scancel 1 2_1 2_2");
    until("all have ended", || yard.ok(&format!("{status} --only-job-state")) == "1 CA\n2_1 CA\n2_2 CA\n2_0 CD");
    assert_eq!(yard.read("work dir/.command.log"), "up\nended");
}

#[test]
fn each_task_has_an_id_of_its_own_that_commands_take() {
    let yard = Yard::with_cpus(3).linked();
    yard.ok(&format!("sbatch --array=5-7 -o own-%j {GATED}"));
    until("all run", || yard.ok("squeue -h -t R -o '%A %i' | xargs") == "2 1_5 3 1_6 1 1_7");
    yard.ok("scancel 3");
    yard.reaches("1_6", "cancelled cancelled");
    assert_eq!(
        yard.ok("sacct -nPX -j 2 -o jobid,state; qyard show 2 --json | grep -m1 id; ls own-* | xargs"),
        "1_5|RUNNING\n  \"id\": \"1_5\",\nown-1 own-2 own-3"
    );
    kill(yard.daemon_pid());
    assert_eq!(yard.ok("qyard submit true"), "4");
    yard.says("sbatch --array=0-1000001 --wrap true", 1, "Invalid job array specification");
}

#[test]
fn a_long_array_is_listed_whole() {
    let yard = Yard::with_cpus(2).linked();
    yard.ok("sbatch -W -a 1-1500 -o /dev/null --wrap true; sbatch -H -a 1-999999:2 --wrap true; scancel '1501_[3-9]'");
    assert_eq!(
        yard.ok("sacct -nPX -j 1 -o jobid | sed s/1_// | cmp - <(seq 1500); squeue -h -o %i"),
        "1501_[1,11-999999:2]"
    );
}

#[test]
fn a_job_can_requeue_itself_as_soon_as_it_starts() {
    let yard = Yard::with_cpus(1).linked();
    yard.write(
        "again",
        "#!/bin/sh\n[ $SLURM_RESTART_COUNT = 20 ] || { scontrol requeue $SLURM_JOB_ID && sleep 600; }\n",
    );
    yard.ok("sbatch -W again; scontrol show job 1 | grep Restarts=20");
    yard.says("sbatch -H again; scontrol requeue 2", 1, "Job is pending execution");
}

#[test]
fn a_job_passes_none_of_its_variables_on() {
    let yard = Yard::with_cpus(2).linked();
    yard.write_program("inner", "echo [$SLURM_ARRAY_TASK_ID$SLURM_NTASKS$SLURM_STEP_ID] $SLURM_JOB_ID");
    yard.ok("sbatch -W -a 3 -n 1 --wrap 'srun sbatch -W -o inner.out inner'");
    assert_eq!(yard.read("inner.out"), "[] 2");
}

#[test]
fn dependencies_and_requests_mean_what_they_do_there() {
    let yard = Yard::new();
    yard.serve("qyard serve --cpus 4 --memory 4G --gpu-list 0:a100,1:t4 --name here");
    yard.link();
    yard.ok(&format!("sbatch -J solo {GATED}; sbatch -J solo -d singleton --wrap true; sbatch -W -d after:1 --wrap true; sbatch -d afternotok:3 --wrap true"));
    assert_eq!(yard.ok("sacct -nPX -j 2,4 -o state,reason"), "PENDING|Dependency\nCANCELLED|DependencyNeverSatisfied");
    yard.open_gate();
    let sees = |options: &str| {
        yard.ok(&format!("srun -Q {options} sh -c 'echo $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES' | sort | xargs"))
    };
    assert_eq!(sees("--exclusive -w here -x other"), "4");
    assert_eq!(sees("--gres=gpu:t4:1 --cpus-per-gpu=3"), "3 1");
    assert_eq!(sees("-n 2 --gpus-per-task=1"), "2 0 2 1");
    assert_eq!(sees("-n 4 --ntasks-per-gpu=2"), "4 0 4 0 4 1 4 1");
    assert_eq!(yard.ok("srun -G 1 srun --gres=none sh -c 'echo [$CUDA_VISIBLE_DEVICES] $SLURM_JOB_GPUS'"), "[] 0");
    assert_eq!(yard.ok("srun --exclusive --mem-per-cpu=100 printenv QYARD_MEMORY"), (400 << 20).to_string());
    for (options, words) in [
        ("-N 2", "--nodes=2 is not supported"),
        ("--reservation=x", "--reservation is not"),
        ("-d aftercorr:1", "aftercorr is not"),
        ("-d afterok:99", "Job dependency problem"),
        ("-c 5", "use --cpus-per-task 4"),
    ] {
        yard.says(&format!("sbatch {options} --wrap true"), 1, words);
    }
    yard.says("qyard config set mail.sendmail=/bin/true; sbatch -H --mail-type=END,TIME_LIMIT_80 --mail-user=a@b.org --wrap true", 0, "no mail for TIME_LIMIT_80");
    assert_eq!(yard.show("last")["mail_to"], "a@b.org");
}

#[test]
fn the_time_limit_is_warned_of_and_then_reached() {
    let yard = Yard::with_cpus(1).linked();
    yard.write_program("task", "trap 'touch warned' USR2; touch ready; while :; do sleep 0.01; done");
    yard.ok("sbatch -t 60 --signal=USR2@1800 --wrap 'srun ./task'");
    until("it is ready", || yard.path("ready").exists() && yard.standing("1") == "running");
    yard.ok("qyard modify 1 --time 1800.001s");
    until("it is warned", || yard.path("warned").exists());
    yard.run("qyard modify 1 --time 1ms; qyard wait 1");
    assert_eq!(
        yard.ok("sacct -nP -j 1 -o jobid,state | xargs; squeue -h -t all -o '%t %r'"),
        "1|TIMEOUT 1.batch|CANCELLED 1.0|CANCELLED\nTO TimeLimit"
    );
}

#[test]
fn no_command_reaches_more_jobs_than_were_meant() {
    let yard = Yard::with_cpus(0).linked();
    yard.ok("for name in a b a,b; do sbatch -J $name --wrap true; done; sbatch -a 1-3 -J many --wrap true");
    let slips = [
        "scancel --me -p ''",
        "scancel -u '' -t PD",
        "scancel --me ''",
        "scancel -s USR1 1.batch 2",
        "qdel -u ''",
        "qdel -u $(id -un) ''",
        "qdel -u daemon 1",
        "qdel 4 -t 1 1 -t 2",
        "scontrol hold ''",
        "scontrol hold timelimit=2",
        "scontrol requeue Incomplete 4",
        "scontrol update jobid=5 timelimit=1",
        "qmod -d batch@nosuch",
        "squeue -j ''",
    ];
    slips.into_iter().for_each(|line| assert_eq!(yard.run(line).status.code(), Some(1), "{line}"));
    yard.ok("scancel -n a,b; SCANCEL_NAME=b scancel --me; scontrol u jobid=1 timelimit=4");
    assert_eq!(yard.ok("squeue -h -o '%i %l'; sinfo -h -o %a"), "1 4:00\n4_[1-3] UNLIMITED\nup");
}

#[test]
fn an_interactive_job_has_a_terminal() {
    let yard = Yard::with_cpus(2).linked();
    assert!(yard.ok("echo 'tty; exit 0' | srun --pty sh").contains("/dev/pts/"));
    yard.says("echo 'srun sh -c \"exit 4\"' | SHELL=/bin/sh salloc -n 2", 4, "tasks 0-1: Exited with exit code 4");
    yard.ok(&format!("sbatch -c 2 {GATED}"));
    yard.says("srun --immediate true", 1, "Requested nodes are busy");
}

#[test]
fn without_a_daemon_no_command_prints_a_list() {
    let yard = Yard::new().linked();
    for command in [
        "squeue",
        "sacct",
        "sinfo",
        "scontrol show job",
        "scontrol ping",
        "sshare",
        "sacctmgr show user",
        "qstat",
        "qstat -xml",
        "qhost",
        "qacct",
    ] {
        let output = yard.run(&format!("QYARD_HOME=/proc/nowhere {command}"));
        assert!(
            !output.status.success() && output.stdout.is_empty() && !output.stderr.is_empty(),
            "{command}: {output:?}"
        );
    }
}

#[test]
fn a_list_gives_up_on_a_daemon_that_hangs() {
    let yard = Yard::with_cpus(1).linked();
    let daemon = yard.daemon_pid();
    signal(daemon, Signal::STOP);
    let output = yard.run("squeue");
    signal(daemon, Signal::CONT);
    assert!(output.status.code() == Some(1) && output.stdout.is_empty(), "{output:?}");
}

#[test]
fn odd_words_make_no_command_panic() {
    let yard = Yard::with_cpus(0).linked();
    yard.ok("sbatch -J $'\\e[31m<\\xff>é' --comment $'\\e[0m' -a 1-3 --wrap true");
    let shown = yard.ok("squeue -o '%j %k'; sacct -P -o jobname,comment; scontrol show job; qstat -xml; qstat -j 1");
    assert!(!shown.contains('\u{1b}') && shown.contains("[31m&lt;\\xff&gt;é"), "{shown}");
    let words = "'' - é $'\\xff' 99999999999999999999 1_[ 1. %.é %99999i , = -1 0 1-:0";
    let commands = "'sbatch --wrap=x '{-a,-t,-d,-b,-x,-C,--mem,--gres,--signal,--export,-o} squeue\\ {-j,-o,-O,-S,-t} sacct\\ {-j,-o,-S} \
        sinfo\\ {-o,-n} scancel 'scontrol '{hold,show,'show hostnames',update,'update job=1'} 'qsub -b y '{-t,-l,-a,-q,-hold_jid} qstat\\ {-j,-s} qdel qhold 'qacct -b'";
    let crashes = format!(
        "for command in {commands}; do for word in {words}; do $command \"$word\" 2>&1 </dev/null | grep -a panicked || true; done; done"
    );
    assert_eq!(yard.ok(&crashes), "");
}

#[test]
fn a_cluster_has_partitions_nodes_and_steps() {
    let hosts = Hosts::new("--cpus 1", &["--cpus 2"]);
    hosts.link();
    assert_eq!(hosts.ok("on b sinfo -h -o '%P %D %N %C'"), "cluster* 2 a,b 0/3/0/3\nbatch 1 b 0/2/0/2");
    hosts.ok("on b sbatch -W -x a -n 2 -o out-%N --wrap 'srun printenv SLURMD_NODENAME'");
    assert_eq!(hosts.read("out-b"), "b\nb");
    assert_eq!(
        hosts.ok("on b sacct -nP -j 1 -o jobid,nodelist,state | xargs"),
        "1|b|COMPLETED 1.batch|b|COMPLETED 1.0|b|COMPLETED"
    );
    assert_eq!(hosts.ok("echo in | srun -w b sh -c 'cat; echo $SLURM_JOB_NODELIST'"), "in\nb");
    hosts.ok(&format!("sbatch -w b {GATED}"));
    assert_eq!(
        hosts.ok("squeue -h -n wrap -o '%n %f'; scontrol show job | grep -o 'ReqNodeList=b' | uniq"),
        "b (null)\nReqNodeList=b"
    );
    hosts.reaches("3", "running");
    hosts.ok("scontrol requeuehold 3; scontrol update nodename=b state=drain reason=repairs");
    hosts.reaches("3", "held");
    assert_eq!(hosts.ok("sinfo -hR -o '%N %E'"), "b repairs");
}

#[test]
#[ignore = "needs root"]
fn users_see_little_of_each_others_jobs_and_change_none() {
    let yard = lab("--cpus 2").linked();
    yard.ok("as alice sbatch --comment secret -o secret.out --wrap 'srun touch secret; until [ -e ../gate ]; do sleep 0.01; done'");
    until("her step has run", || yard.ok("as alice sacct -nP -j 1.0 -o state") == "COMPLETED");
    let shown = yard.ok("as bob squeue -o %all; as bob scontrol show job 1; as bob sacct -j 1 -o all -P; as bob qstat -j 1; as bob qyard show 1 --json");
    assert!(shown.contains("61001") && !shown.contains("secret") && !shown.contains("touch"), "{shown}");
    for command in [
        "scancel 1",
        "scancel -s USR1 1",
        "scancel -u 61001",
        "scontrol requeue 1",
        "scontrol update job=1 comment=x",
        "scontrol write batch_script 1 -",
    ] {
        yard.says(&format!("as bob {command}"), 1, "another user's");
    }
    yard.says("as bob qdel 1 >&2", 1, "another user's");
    yard.ok("as bob scancel --state=RUNNING; as otto scancel -n wrap");
    assert_eq!(yard.standing("1"), "running");
}
