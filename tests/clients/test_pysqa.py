from pathlib import Path

import pytest
from pysqa import QueueAdapter


@pytest.mark.parametrize("kind", ["SLURM", "SGE"])
def test_jobs_run_fail_and_are_deleted(yard, kind):
    adapter = QueueAdapter(queue_type=kind)
    options = {"partition": "batch" if kind == "SLURM" else "smp"}

    def submit(command, **more):
        folder = str(Path.cwd())
        return adapter.submit_job(
            working_directory=folder, command=command, cores=1, run_time_max=300, **options, **more
        )

    endless = submit("sleep 600")
    first = submit("echo $((6 * 7)) > answer")
    submit("exit 3", **({"dependency_list": [first]} if kind == "SLURM" else {}))
    yard.until(lambda: yard.states() == ["running", "succeeded", "failed"])
    assert Path("answer").read_text() == "42\n"
    assert adapter.get_status_of_jobs([endless, first]) == ["running", "finished"]
    # pysqa cannot read a list of Grid Engine's that is empty.
    other = submit("sleep 600")
    adapter.delete_job(endless)
    yard.until(lambda: adapter.get_status_of_job(endless) is None)
    assert yard.states()[0] == "cancelled" and adapter.get_status_of_job(other) == "running"
