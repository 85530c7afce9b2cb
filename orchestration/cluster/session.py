"""Joins a Ray cluster, or the private one, for the length of a command."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants

from orchestration.cluster.site import Site
from orchestration.credentials import redacted
from orchestration.data import files
from orchestration.errors import InputError


@contextlib.contextmanager
def ray_session(site: Site, log_location: str) -> Iterator[None]:
    with _logging_to(log_location), contextlib.ExitStack() as stack:
        if site.address != "":
            stack.callback(ray.shutdown)
            if site.head:  # Ray reads this switch when it is imported, which the caller may have done already
                stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
            _connect(site)
        logging.getLogger("ray").info("Session: %s", ray.get_runtime_context().get_session_name())
        yield


def _connect(site: Site) -> None:
    address = site.head.address() if site.head else site.address
    runtime_env: dict[str, Any] = {"env_vars": {"HOME": str(Path.home())}} if site.head else {}
    if site.fork_server:
        runtime_env["py_executable"] = site.fork_server.python if site.head else site.fork_server.python_on_any_node
    try:
        ray.init(address, log_to_driver=False, configure_logging=False, runtime_env=runtime_env)
    except ConnectionError as error:
        raise InputError(f"Can't join the Ray cluster at '{address}': {error}") from None
    if site.fork_server:
        site.fork_server.take_node(ray.get_runtime_context().get_node_id())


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
                files.write(location, redacted(Path(log.name).read_text()).encode(), durable=False)
