import os

import parsl
import pytest
from parsl.executors import HighThroughputExecutor
from parsl.jobs.states import JobState
from parsl.launchers import SrunLauncher
from parsl.providers import GridEngineProvider, SlurmProvider

# Workers import the module that an app was defined in.
IMPORTS = f"export PYTHONPATH='{os.path.dirname(__file__)}' PYTHONDONTWRITEBYTECODE=1"
BLOCK = {"walltime": "00:10:00", "max_blocks": 1, "worker_init": IMPORTS}
PROVIDERS = {
    "slurm": lambda: SlurmProvider("batch", launcher=SrunLauncher(), **BLOCK),
    "grid-engine": lambda: GridEngineProvider(queue="batch", **BLOCK),
}


@pytest.mark.parametrize("dialect", PROVIDERS)
def test_apps_run_in_a_block_that_is_cancelled_afterwards(yard, dialect):
    @parsl.python_app
    def job_and_square(number):
        import os

        return os.environ["QYARD_JOB_ID"], number**2

    executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=PROVIDERS[dialect]())
    with parsl.load(parsl.Config(executors=[executor])):
        assert [future.result() for future in map(job_and_square, [2, 3])] == [("1", 4), ("1", 9)]
    yard.until(lambda: "running" not in yard.states())
    assert "cancel requested" in yard.qyard("show", "1")


# Parsl takes a job that Grid Engine no longer lists for completed.
@pytest.mark.parametrize(("dialect", "end"), [("slurm", JobState.FAILED), ("grid-engine", JobState.COMPLETED)])
def test_a_provider_follows_a_failing_job_and_cancels_another(yard, dialect, end):
    provider = PROVIDERS[dialect]()
    provider.script_dir = os.getcwd()
    provider.launcher = lambda command, *_: command
    failing, endless = provider.submit("exit 3", 1), provider.submit("sleep 600", 1)
    yard.until(lambda: [status.state for status in provider.status([failing, endless])] == [end, JobState.RUNNING])
    assert provider.cancel([endless]) == [True]
    yard.until(lambda: yard.states() == ["failed", "cancelled"])
