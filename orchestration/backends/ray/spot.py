"""Turns EC2's two-minute notice for a spot instance into a drain of its Ray node, which the pool then empties."""

import contextlib
import os
import threading
import time
import urllib.request
from http.client import HTTPException
from pathlib import Path

import ray

from orchestration.ray_internals.core import drain_node

_POLL_SECONDS = 5  # as AWS advises
_NOTICE_SECONDS = 120
_EC2_ENDPOINT = "http://169.254.169.254"
_VENDOR_FILE = Path("/sys/class/dmi/id/sys_vendor")


def watch_for_notice() -> None:
    if endpoint := metadata_endpoint():
        node = ray.get_runtime_context().get_node_id()
        threading.Thread(target=_drain_on_notice, args=[endpoint, node], daemon=True).start()


def metadata_endpoint() -> str | None:
    """None unless this machine is known to have one. The variables are those of AWS's own clients."""
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        return None
    if endpoint := os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT"):
        return endpoint.rstrip("/")
    with contextlib.suppress(OSError):
        if _VENDOR_FILE.read_text().strip() == "Amazon EC2":
            return _EC2_ENDPOINT
    return None


def _drain_on_notice(endpoint: str, node: str) -> None:
    while not _has_notice(endpoint):
        time.sleep(_POLL_SECONDS)
    drain_node(node, "EC2 spot notice", _NOTICE_SECONDS)


def _has_notice(endpoint: str) -> bool:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy would ask about its own machine

    def ask(method: str, path: str, headers: dict[str, str]) -> str:
        request = urllib.request.Request(f"{endpoint}/latest/{path}", headers=headers, method=method)
        with opener.open(request, timeout=2) as response:
            return str(response.read().decode())

    try:
        token = ask("PUT", "api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
        return bool(ask("GET", "meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token}))
    except OSError, HTTPException:  # the answer is 404 until there is a notice
        return False
