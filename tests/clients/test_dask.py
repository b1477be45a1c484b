import dask.array
import pytest
from dask_jobqueue import SGECluster, SLURMCluster
from distributed import Client


@pytest.mark.parametrize(
    ("kind", "options"),
    [(SLURMCluster, {"account": "lab"}), (SGECluster, {"project": "lab", "resource_spec": "h_vmem=1G"})],
)
def test_workers_compute_one_fails_and_the_rest_are_cancelled(yard, kind, options):
    settings = {"cores": 1, "memory": "1GB", "queue": "batch", "walltime": "00:10:00", "log_directory": "logs"}
    settings["scheduler_options"] = {"host": "127.0.0.1", "dashboard_address": None}
    prologue = ["if mkdir first; then exit 3; fi"]
    with kind(**settings, **options, job_script_prologue=prologue) as cluster, Client(cluster) as client:
        cluster.scale(jobs=3)
        client.wait_for_workers(2, timeout=120)
        assert dask.array.arange(100_000, chunks=10_000).sum().compute() == 4_999_950_000
        assert sorted(yard.states()) == ["failed", "running", "running"]
        assert [job["exit_code"] for job in yard.jobs() if job["state"] == "failed"] == [3]
    yard.until(lambda: "running" not in yard.states())
    timelines = [yard.qyard("show", job["id"]) for job in yard.jobs()]
    assert any("cancel requested" in timeline for timeline in timelines)
