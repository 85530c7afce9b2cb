"""Joins a Ray cluster, or the private one, for the length of a command."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

from orchestration.backends.ray.cluster import Cluster, choose_cluster
from orchestration.config.experiment import Experiment
from orchestration.credentials import redacted
from orchestration.data import files
from orchestration.errors import InputError
from orchestration.patching import environment, replaced
from orchestration.ray_internals.core import auto_init_with, on_loopback_only


@contextlib.contextmanager
def connected(cluster: Cluster, log_location: str) -> Iterator[None]:
    with _logging_to(log_location), contextlib.ExitStack() as stack:
        if cluster.address != "":
            _connect(cluster, stack)
        logging.getLogger("ray").info("Session: %s", ray.get_runtime_context().get_session_name())
        yield


@contextlib.contextmanager
def private_ray_on_demand(experiment: Experiment) -> Iterator[None]:
    """Some callbacks use Ray even under `--local`. A bare `ray.init()` would listen on every interface."""
    with contextlib.ExitStack() as stack:

        def connect() -> None:
            if not ray.is_initialized():
                cluster = stack.enter_context(choose_cluster("local", experiment))
                stack.enter_context(environment(cluster.environment))
                if cluster.fork_server:
                    cluster.fork_server.serve(workers_read_data=False)
                _connect(cluster, stack)

        with auto_init_with(connect):
            yield


def _connect(cluster: Cluster, stack: contextlib.ExitStack) -> None:
    stack.callback(ray.shutdown)
    if cluster.head:
        stack.enter_context(on_loopback_only())
    address = cluster.head.address() if cluster.head else cluster.address
    runtime_env: dict[str, Any] = {"env_vars": {"HOME": str(Path.home())}} if cluster.head else {}
    if cluster.fork_server:
        runtime_env["py_executable"] = (
            cluster.fork_server.python if cluster.head else cluster.fork_server.python_on_any_node
        )
    try:
        ray.init(address, log_to_driver=False, configure_logging=False, runtime_env=runtime_env)
    except ConnectionError as error:
        raise InputError(f"Can't join the Ray cluster at '{address}': {error}") from None
    if cluster.fork_server:
        cluster.fork_server.take_node(ray.get_runtime_context().get_node_id())


@contextlib.contextmanager
def _logging_to(location: str) -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("ray", "ray.tune", "ray.train", "ray.data")]
    with tempfile.NamedTemporaryFile("w+") as log, contextlib.ExitStack() as stack:
        handler = logging.StreamHandler(log)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        stack.enter_context(contextlib.redirect_stdout(log))
        stack.enter_context(contextlib.redirect_stderr(log))
        for logger in loggers:
            stack.enter_context(replaced(logger, "handlers", [handler]))
            stack.enter_context(replaced(logger, "propagate", False))
        try:
            yield
        finally:
            log.flush()
            with contextlib.suppress(OSError):
                files.write(location, redacted(Path(log.name).read_text()).encode(), durable=False)
