from datetime import timedelta
from pathlib import Path

from psij import Job, JobAttributes, JobExecutor, JobSpec, JobState, ResourceSpecV1
from psij.executors.batch.slurm import SlurmExecutorConfig


def test_jobs_complete_fail_and_are_cancelled(yard):
    config = SlurmExecutorConfig(queue_polling_interval=1, initial_queue_polling_delay=0, work_directory=Path.cwd())
    executor = JobExecutor.get_instance("slurm", config=config)

    def submit(line, **more):
        attributes = JobAttributes(duration=timedelta(minutes=5), queue_name="batch", account="lab")
        job = Job(JobSpec("/bin/sh", ["-c", line], directory=Path.cwd(), attributes=attributes, **more))
        executor.submit(job)
        return job

    ranks = submit("touch rank-$SLURM_PROCID", launcher="srun", resources=ResourceSpecV1(process_count=2))
    assert ranks.wait().state == JobState.COMPLETED
    assert sorted(path.name for path in Path().glob("rank-*")) == ["rank-0", "rank-1"]

    failed = submit("exit 3").wait()
    assert (failed.state, failed.exit_code) == (JobState.FAILED, 3)

    endless = submit("sleep 600")
    endless.wait(target_states=JobState.ACTIVE)
    assert endless.native_id in executor.list()
    endless.cancel()
    assert endless.wait().state == JobState.CANCELED
    yard.until(lambda: yard.states()[2] == "cancelled")
