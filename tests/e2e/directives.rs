//! Other systems' directives under `qyard submit`, and the native options that they rest on.

use crate::yard::Yard;

fn yard() -> Yard {
    let yard = Yard::new();
    yard.serve("qyard serve --cpus 4 --memory 8G --gpu-list 0,1 --name here");
    yard
}

/// The output of the script, whose last line is `echo` of the variables.
fn run(yard: &Yard, options: &str, directives: &str, variables: &str) -> String {
    yard.write("job.sh", format!("#!/bin/sh\n{directives}\necho {variables}\n"));
    yard.output_of(&format!("qyard submit {options} job.sh"))
}

fn booked(yard: &Yard) -> String {
    let job = yard.show("last");
    format!(
        "{} {} {} {}",
        job["cpus"],
        job["memory_bytes"].as_u64().unwrap_or(0) >> 20,
        job["gpus"],
        job["time_limit_seconds"]
    )
}

#[test]
fn slurm_and_grid_engine_directives_set_their_variables() {
    let yard = yard();
    let slurm = "#SBATCH -J fold -c 2 --mem=1G # as ever\n#SBATCH --gres=gpu:1 -t 1:30:00 -A lab";
    assert_eq!(
        run(&yard, "", slurm, "$SLURM_JOB_ID $SLURM_JOB_NAME $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE"),
        "1 fold 2 1024"
    );
    assert_eq!((booked(&yard), &yard.show("1")["tags"]["account"]), ("2 1024 1.0 5400.0".into(), &"lab".into()));
    let both = format!("{slurm}\n#QYARD --cpus 3 --name own");
    assert_eq!(
        run(&yard, "--name typed --array 5", &both, "$SLURM_JOB_NAME $SLURM_CPUS_PER_TASK $SLURM_ARRAY_TASK_ID"),
        "typed 3 5"
    );
    let grid = "#$ -N dock -pe anything 2-8\n#$ -l h_vmem=1G,h_rt=600 -t 3-4";
    assert_eq!(run(&yard, "", grid, "$JOB_NAME $NSLOTS $SGE_TASK_ID $PE"), "dock 2 3 anything\ndock 2 4 anything");
    assert_eq!(booked(&yard), "2 2048 0.0 600.0");
    assert_eq!(run(&yard, "--directives none", slurm, "[$SLURM_JOB_ID]"), "[]");
    assert_eq!(run(&yard, "--directives grid-engine", &format!("{slurm}\n#$ -N second"), "$JOB_NAME"), "second");
    yard.says("qyard submit job.sh", 0, "line 4: only the directives of slurm are read");
}

#[test]
fn every_kind_of_pbs_is_read() {
    let yard = yard();
    let variables = "$PBS_JOBID $PBS_JOBNAME $NCPUS $(wc -l < $PBS_NODEFILE) $OMP_NUM_THREADS $PBS_ARRAYID$PBS_ARRAY_INDEX$PBS_SUBREQNO";
    let cases = [
        (
            "#PBS -N torque\n#PBS -l nodes=1:ppn=4:gpus=1,pmem=256mb\n#PBS -l walltime=1:00:00",
            "1 torque 4 4",
            "4 1024 1.0 3600.0",
        ),
        (
            "#PBS -N pro -J 2-4:2\n#PBS -l select=2:ncpus=2:mpiprocs=1:mem=1gb:ngpus=1 -l walltime=90",
            "2_2 pro 4 2 2 222\n2_4 pro 4 2 2 444",
            "4 2048 2.0 90.0",
        ),
        (
            "#PBS -N nqsv -b 1 -t 7\n#PBS -l elapstim_req=00:10:00,cpunum_job=3,memsz_job=2GB,gpunum_job=2",
            "3_7 nqsv 3 3 777",
            "3 2048 2.0 600.0",
        ),
        (
            "#PBS -N long --cpunum-lhost=2 --memsz-lhost=512mb --gpunum-lhost=1 -W depend=afterok:1:2[]",
            "4 long 2 2",
            "2 512 1.0 null",
        ),
    ];
    for (directives, output, booking) in cases {
        assert_eq!((run(&yard, "", directives, variables), booked(&yard)), (output.into(), booking.into()));
    }
    run(&yard, "", "#PBS -t 1-2 -j oe -o log -v A=\"x y\"", "$A $PBS_O_WORKDIR >&2");
    assert_eq!(yard.read("log-2"), format!("x y {}", yard.path("").display()).trim_end_matches('/'));
    for (directive, words) in [
        ("-l nodes=2", "nodes=2 is not supported"),
        ("-b 4", "-b 4 is not"),
        ("-l walltime=x", "walltime cannot be"),
        ("-I", "line 1: -I is not"),
        ("-Y", "invalid option"),
    ] {
        yard.says(&format!("printf '#PBS {directive}\\ntrue' | qyard submit"), 1, words);
    }
}

#[test]
fn a_script_from_windows_gives_the_same() {
    let yard = yard().linked();
    yard.write(
        "slurm.sh",
        "\u{feff}\r\n#!/bin/sh\r\n\r\n#sbatch -J same -o out\r\n#$ -N same -cwd -o out\r\necho $QYARD_JOB_NAME",
    );
    for submit in ["sbatch -W", "qsub -sync y", "qyard run"] {
        assert_eq!(yard.ok(&format!("rm -f out; {submit} slurm.sh >/dev/null; cat out")), "same", "{submit}");
    }
}

#[test]
fn an_unknown_name_is_refused_with_the_command_that_makes_it_work() {
    let yard = yard().linked();
    yard.ok("qyard config set host.classes=large host.resource.matlab=2");
    let cases = [
        (
            "sbatch -p gpu --wrap true",
            "the only one is batch; `qyard queue set batch aliases+=gpu`",
            "qyard queue set batch aliases+=gpu",
        ),
        (
            "sbatch -C big --wrap true",
            "its classes are: large; `qyard config set alias.big=class.NAME`",
            "qyard config set alias.big=class.large",
        ),
        (
            "qsub -l lic_ml=2 -b y true",
            "its resources are: matlab; `qyard config set alias.lic_ml=",
            "qyard config set alias.lic_ml=resource.matlab",
        ),
        (
            "qsub -l tmem=2G -b y true",
            "there are: matlab; `qyard config set alias.tmem=memory`",
            "qyard config set alias.tmem=memory",
        ),
        ("qsub -l highp -b y true", "unknown resource \"highp\"", "qyard config set alias.highp=none"),
        ("qsub -l d_rt=1:00:00 -b y true", "alias.d_rt=time`", "qyard config set alias.d_rt=time"),
        ("qsub -l os=el9 -b y true", "alias.os=none` has", "qyard config set alias.os=none"),
    ];
    for (submit, words, remedy) in cases {
        yard.says(submit, 1, words);
        yard.ok(&format!("{remedy}; {submit}"));
    }
    let jobs = ["2", "3", "4", "5"].map(|id| yard.show(id));
    assert!(jobs[0]["classes"][0] == "large" && jobs[1]["resources"]["matlab"] == 2, "{jobs:?}");
    assert!(jobs[2]["memory_bytes"] == 2u64 << 30 && jobs[3]["tags"]["highp"] == "true", "{jobs:?}");
    yard.says("qyard config set alias.x=y", 1, "it is cpus, memory");
}

#[test]
fn files_variables_and_tags_are_filled_in_and_kept() {
    let yard = yard();
    yard.ok("echo one > in-01; echo two > in-02; echo old > here-1.log");
    let options = "--array 1-2 --input 'in-{task:2}' -o '{host}-{task}.log' --merge --append --fill 'WHO={id}/{task}{brace}' --tag why=test";
    yard.ok(&format!("qyard run {options} -c 'cat; echo $WHO >&2; qyard run printenv WHO || true'"));
    assert_eq!((yard.read("here-1.log"), yard.read("here-2.log")), ("old\none\n1/1{".into(), "two\n1/2{".into()));
    assert_eq!(yard.ok("qyard logs 1_2; qyard show 1 | grep ^tag"), "two\n1/2{\ntag          why=test");
    yard.says("qyard submit --fill 'A={nosuch}' true", 1, "cannot fill in A={nosuch}");
    yard.says("qyard submit --input nosuch true", 1, "there is no nosuch to read");
    yard.says("qyard submit --not-class here true", 1, "the only host of its queue");
    yard.says("qyard submit --dry-run --class here true", 0, "would be taken");
    assert_eq!(yard.ok("echo 'echo copied' | qyard submit; qyard show 4 --script"), "4\necho copied");
}

#[test]
fn memory_can_be_booked_without_being_the_limit() {
    let yard = yard();
    assert_eq!(yard.ok("qyard run --memory 8M --memory-limit none -c 'x=$(head -c 40M /dev/zero | tr \"\\0\" x); sleep 0.3; echo [$QYARD_MEMORY]'"), "[]");
    yard.ok("qyard queue set batch default.memory=1G");
    assert_eq!(yard.ok("qyard run --memory 64M --memory-limit none printenv QYARD_MEMORY"), (64 << 20).to_string());
}

#[test]
fn placeholders_cannot_swell_without_bound() {
    let yard = yard();
    let (name, path) = ("n".repeat(255), "{name}".repeat(600));
    yard.says(&format!("qyard submit --fill X={} true", "{id}".repeat(1025)), 1, "the placeholders are over the limit");
    yard.ok(&format!("qyard submit --name {name} -o {path} --fill X={} true", "{stdout}".repeat(1000)));
    assert_eq!(yard.finish("1")["reason"], "start_failed");
    assert_eq!(yard.ok("printf '#QYARD --fill X={id}\\necho $X' | qyard run --env X=typed"), "typed");
    yard.says("printf '#PBS -l %s1\\ntrue' $(printf 'nodes=%.0s' $(seq 20000)) | qyard submit", 1, "nodes cannot have");
}
