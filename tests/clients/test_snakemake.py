import signal
import subprocess
from pathlib import Path

SNAKEFILE = """
rule total:
    input: expand("{number}.square", number=[2, 3])
    output: "total"
    threads: 2
    resources: mem_mb=1000, runtime=5
    shell: "cat {input} | paste -sd+ | xargs -I@ bash -c 'echo $((@))' > {output}"

rule square:
    output: "{number}.square"
    resources: mem_mb=1000, slurm_account="lab"
    shell: "echo $(({wildcards.number} ** 2)) > {output}"

rule broken:
    output: "never"
    shell: "exit 3"

rule endless:
    output: "late"
    shell: "touch started; sleep 600"
"""


def snakemake(target):
    Path("Snakefile").write_text(SNAKEFILE)
    pace = ["--slurm-init-seconds-before-status-checks", "1", "--seconds-between-status-checks", "1"]
    command = ["snakemake", target, "--executor", "slurm", "--jobs", "2", *pace]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process):
    log = process.communicate()[0]
    print(log)
    return process.returncode, log


def test_a_workflow_runs(yard):
    assert finish(snakemake("total"))[0] == 0
    assert Path("total").read_text() == "13\n"
    assert yard.states() == ["succeeded"] * 3


def test_a_failing_rule_is_reported(yard):
    status, log = finish(snakemake("broken"))
    assert status == 1 and "SLURM status is: 'FAILED'" in log


def test_an_interrupt_cancels_the_job(yard):
    process = snakemake("endless")
    yard.until(Path("started").exists)
    process.send_signal(signal.SIGINT)
    finish(process)
    yard.until(lambda: yard.states() == ["cancelled"])


def test_a_job_that_someone_else_cancels_ends_the_workflow(yard):
    process = snakemake("endless")
    yard.until(Path("started").exists)
    subprocess.run(["scancel", "--me"], check=True)
    status, log = finish(process)
    assert status == 1 and "SLURM status is: 'CANCELLED'" in log
