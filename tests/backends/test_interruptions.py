"""Spot notices, retries, and the cores that a private Ray may use."""

import contextlib
import http.server
import os
import sys
import threading
from pathlib import Path

import pytest
from clusters import Head
from support import as_arguments, command, history, journal, result_of, run, start, starts, wait_until

from orchestration.backends.ray import spot

pytestmark = pytest.mark.slow

DIES_AGAIN_AND_AGAIN = """
import os, pathlib, time
import toy

class Unlucky(toy.Toy):
    def step(self, model, update):
        if update.step in (25, 45) and not (marker := pathlib.Path(f"died-{update.step}")).exists():
            marker.touch()
            while not any(f'"step":{update.step - 5},' in file.read_text() for file in pathlib.Path().rglob("*.jsonl")):
                time.sleep(0.05)
            os.kill(os.getpid(), 9)
        update(self.loss)
"""


@contextlib.contextmanager
def metadata_service(notice):
    """As EC2's: it wants a token, and has nothing to say until `notice` is set."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self, status, body=b""):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

        def do_PUT(self):
            is_sound = self.path == "/latest/api/token" and self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
            self.answer(200 if is_sound else 400, b"the-token")

        def do_GET(self):
            if self.headers["X-aws-ec2-metadata-token"] != "the-token":
                self.answer(401)
            elif self.path == "/latest/meta-data/spot/instance-action" and notice.is_set():
                self.answer(200, b'{"action": "terminate", "time": "2030-01-01T00:00:00Z"}')
            else:
                self.answer(404)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_spot_notice_makes_a_trial_checkpoint_and_go_on_elsewhere_with_no_retry_used(toy):
    overrides = {"model.dropout": 0.2, "trainer.epochs": 1, "data.rows": 800, "resources.retries": 0}
    expected = run(toy, overrides | {"storage": "local"})
    (gate := Path("gate").absolute()).touch()
    arguments = as_arguments(overrides | {"environment.env": ["TOY_GATE"]})
    with Head("--num-cpus=0", dashboard=False) as head, metadata_service(notice := threading.Event()) as endpoint:
        on_ec2 = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": endpoint, "AWS_EC2_METADATA_DISABLED": "false"}
        with (
            head.add_node(2, "--num-cpus=1", **on_ec2),
            start("run", toy, *arguments, "--address", head.address, env=os.environ | {"TOY_GATE": str(gate)}) as ran,
        ):
            wait_until(starts)
            notice.set()
            saved = wait_until(lambda: [event["step"] for event in journal() if "checkpoint" in event])
            gate.unlink()
            with head.add_node(3, "--num-cpus=1"):
                output = ran.communicate()[0]

    assert ran.returncode == 0, output
    assert "about to be taken away" in output
    assert [event.get("step", 0) for event in starts()] == [0, *saved]
    assert history(result_of("status", "toy")) == history(expected)


@pytest.mark.parametrize(
    ("vendor", "disabled", "is_asked"),
    [("Amazon EC2\n", "", True), ("Amazon EC2\n", "True", False), ("QEMU\n", "", False), (None, "", False)],
)
def test_only_a_machine_that_says_it_is_on_ec2_has_a_metadata_service(monkeypatch, vendor, disabled, is_asked):
    """This only chooses an address, and contacts none."""
    monkeypatch.setattr(spot, "_VENDOR_FILE", file := Path("sys_vendor"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", disabled)
    monkeypatch.delenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", raising=False)
    if vendor:
        file.write_text(vendor)
    assert bool(spot.metadata_endpoint()) == is_asked


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
def test_retries_count_from_the_last_checkpoint_and_a_private_ray_keeps_to_its_cores(toy):
    (toy.parent / "unlucky.py").write_text(DIES_AGAIN_AND_AGAIN)
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])}
    done = command("run", toy, "trainable=project/unlucky.py:Unlucky", "resources={retries: 1, gpus: 0}", **one_core)
    assert "has room for 1 at once" in done.stdout
    assert [event.get("step", 0) for event in starts()] == [0, 20, 40]
