import operator
import time

import pytest
import submitit


def executor(minutes=5, **more):
    executor = submitit.AutoExecutor(folder="logs", cluster="slurm")
    executor.update_parameters(timeout_min=minutes, mem_gb=1, slurm_partition="batch", **more)
    return executor


def state_of(job):
    return job.get_info(mode="force").get("State", "")


def test_an_array_a_failure_and_a_cancel(yard):
    jobs = executor(slurm_array_parallelism=2).map_array(operator.truediv, [6, 8, 1], [3, 2, 0])
    assert [job.result() for job in jobs[:2]] == [2, 4]
    with pytest.raises(submitit.core.utils.FailedJobError, match="ZeroDivisionError"):
        jobs[2].result()
    yard.until(lambda: [state_of(job) for job in jobs] == ["COMPLETED", "COMPLETED", "FAILED"])

    sleeper = executor().submit(time.sleep, 600)
    yard.until(lambda: state_of(sleeper) == "RUNNING")
    sleeper.cancel()
    yard.until(lambda: state_of(sleeper).startswith("CANCELLED"))


def test_each_task_of_a_job_has_its_rank(yard):
    job = executor(tasks_per_node=2).submit(lambda: submitit.JobEnvironment().global_rank)
    assert job.results() == [0, 1]


def test_a_job_checkpoints_and_requeues_itself_before_its_time_limit(yard):
    class Counter:
        checkpoints = 0

        def __call__(self):
            while not self.checkpoints:
                time.sleep(0.1)
            return self.checkpoints

        def checkpoint(self):
            self.checkpoints += 1
            return submitit.helpers.DelayedSubmission(self)

    job = executor(minutes=1, slurm_signal_delay_s=35).submit(Counter())
    assert job.result() == 1
    yard.until(lambda: yard.states() == ["succeeded"])
    assert "requeued" in yard.qyard("show", job.job_id)
    assert job.stdout().count("Starting with JobEnvironment") == 2
