import json
import os
import subprocess
import time

import pytest


class Yard:
    """A daemon of the test's own, with both dialects on PATH."""

    def qyard(self, *words):
        command = [os.environ["QYARD_UNDER_TEST"], *words]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def jobs(self):
        return json.loads(self.qyard("list", "--all", "--json"))

    def states(self):
        return [job["state"] for job in self.jobs()]

    def until(self, holds, seconds=120):
        deadline = time.monotonic() + seconds
        while not holds():
            assert time.monotonic() < deadline, self.jobs()
            time.sleep(0.1)


@pytest.fixture
def yard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("QYARD_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    yard = Yard()
    yard.qyard("config", "set", "host.cpus=2", "host.memory=8G")
    for dialect in ["slurm", "grid-engine"]:
        yard.qyard("links", "bin", "--dialect", dialect)
    yield yard
    yard.qyard("cancel", "--all")
    yard.until(lambda: set(yard.states()) <= {"succeeded", "failed", "cancelled"})
    yard.qyard("daemon", "stop")
