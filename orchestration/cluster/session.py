"""Joins a Ray cluster, or starts a private one, for the length of a command."""

import contextlib
import logging
import os
import site as python_site
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import psutil
import ray
import torch
from ray._private import ray_constants, worker

from orchestration.cluster.site import Site
from orchestration.data import files
from orchestration.errors import InputError


@contextlib.contextmanager
def ray_session(site: Site, log_location: str) -> Iterator[None]:
    with _logging_to(log_location), contextlib.ExitStack() as stack:
        if site.address is None:
            stack.enter_context(_private_ray(site))
        elif site.address:
            try:
                ray.init(site.address, log_to_driver=False, configure_logging=False)
            except ConnectionError as error:
                raise InputError(f"Can't join the Ray cluster at '{site.address}': {error}") from None
            stack.callback(ray.shutdown)
        logging.getLogger("ray").info("Session: %s", ray.get_runtime_context().get_session_name())
        yield


@contextlib.contextmanager
def _private_ray(site: Site) -> Iterator[None]:
    forks = site.fork_server and site.fork_server.executable
    runtime_env = {"env_vars": {"HOME": str(Path.home())}, **({"py_executable": forks} if forks else {})}
    earlier = set(psutil.Process().children())
    # Ray reads this switch when it is imported, which the caller may have done already.
    with tempfile.TemporaryDirectory() as home, mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        # Without a cluster file in its home folder, a head asks cloud metadata services who it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        try:
            with (
                mock.patch.dict(os.environ, HOME=home, PYTHONUSERBASE=python_site.getuserbase()),
                mock.patch.object(sys, "executable", forks or sys.executable),
            ):
                ray.init(
                    "local",
                    include_dashboard=False,
                    log_to_driver=False,
                    configure_logging=False,
                    runtime_env=runtime_env,
                    num_gpus=None if torch.cuda.device_count() else 0,  # none that a CPU build of torch could use
                )
            yield
        finally:
            started = [child for child in psutil.Process().children() if child not in earlier]
            _end([process for child in started for process in _family(child)])


def _family(process: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def _end(processes: list[psutil.Process]) -> None:
    is_shut_down = threading.Event()

    def kill_all() -> None:
        # The driver's own goodbye to them comes first, or it would wait seconds for an answer.
        while hasattr(worker.global_worker, "core_worker") and not is_shut_down.wait(0.01):
            pass
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()

    # Ray gives each of its processes a second to leave, though they hold nothing that needs saving.
    impatience = threading.Thread(target=kill_all, daemon=True)
    impatience.start()
    ray.shutdown()
    is_shut_down.set()
    impatience.join()


@contextlib.contextmanager
def _logging_to(location: str) -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("ray", "ray.tune", "ray.train", "ray.data")]
    with tempfile.NamedTemporaryFile("w+") as log, contextlib.ExitStack() as stack:
        handler = logging.StreamHandler(log)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        stack.enter_context(contextlib.redirect_stdout(log))
        stack.enter_context(contextlib.redirect_stderr(log))
        for logger in loggers:
            stack.enter_context(mock.patch.multiple(logger, handlers=[handler], propagate=False))
        try:
            yield
        finally:
            log.flush()
            with contextlib.suppress(OSError):
                files.write(location, files.without_credentials(Path(log.name).read_text()).encode(), durable=False)
