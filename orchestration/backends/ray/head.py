"""The process that starts a private Ray and holds it, so that Ray comes up while the driver imports and plans."""

import contextlib
import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from orchestration.errors import ExperimentError


class PrivateHead:
    def __init__(self, environment: dict[str, str], python: str) -> None:
        """Ray starts its own Python processes with `python`."""
        self._home = tempfile.TemporaryDirectory(prefix="orchestration-", ignore_cleanup_errors=True)
        # Without a cluster file in its home folder, a head asks cloud metadata services who it is.
        Path(self._home.name, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self._log = Path(self._home.name, "log")
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, python, self._home.name],
                env=environment | {"HOME": self._home.name, "PYTHONUSERBASE": site.getuserbase()},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def address(self) -> str:
        """Waits until Ray is up."""
        assert self._process.stdout
        if not (address := self._process.stdout.readline().strip()):
            raise ExperimentError(f"Ray failed to start. --local trains without it.\n{self._log.read_text()[-1000:]}")
        return address

    def close(self) -> None:
        with contextlib.suppress(OSError, psutil.Error):
            os.killpg(self._process.pid, signal.SIGSTOP)  # or it could start more processes than we have seen
            _kill_group_and_descendants(self._process.pid)
        self._process.communicate()
        self._home.cleanup()


def usable_cpus() -> int:
    """Ray itself heeds a container's limit, but not the affinity that SLURM or `taskset` sets."""
    from orchestration.ray_internals.core import cpus_in_container

    cpus = max(1, int(cpus_in_container()))
    return min(cpus, len(os.sched_getaffinity(0))) if sys.platform == "linux" else cpus


def _kill_group_and_descendants(leader: int) -> None:
    """Ray would give each of its processes a second to leave, though they hold nothing that needs saving."""
    for process in psutil.Process(leader).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()
    os.killpg(leader, signal.SIGKILL)


def _hold(python: str, home: str) -> None:
    answer = open(os.dup(1), "w")  # noqa: SIM115
    os.dup2(2, 1)
    import ray

    from orchestration.ray_internals.core import without_dashboard_agent

    sys.executable = python
    with without_dashboard_agent():
        ray.init("local", num_cpus=usable_cpus(), include_dashboard=False, log_to_driver=False)
    with contextlib.suppress(OSError):
        print(ray.get_runtime_context().gcs_address, file=answer, flush=True)
    sys.stdin.read()  # ends if the driver is killed
    shutil.rmtree(home, ignore_errors=True)
    _kill_group_and_descendants(os.getpid())


if __name__ == "__main__":
    _hold(*sys.argv[1:])
