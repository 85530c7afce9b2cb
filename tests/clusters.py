"""Real Ray nodes on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest
from support import free_port, processes_named, wait_until

FAKE_NODES = "ray.autoscaler._private.fake_multi_node.node_provider"
BIN = Path(sys.executable).parent


class Node:
    def __init__(self, *arguments, within=(), **environment):
        ports = [f"--{name}={free_port()}" for name in ("dashboard-agent-listen-port", "metrics-export-port")]
        self.process = subprocess.Popen(
            [*within, BIN / "ray", "start", "--block", "--object-store-memory=200000000", *ports, *arguments],
            env=os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []

    def kill(self):
        for process in [*self.family(), self.process]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Head(Node):
    def __init__(self, *arguments, dashboard=True, port=None, **environment):
        port, dashboard_port = port or free_port(), free_port()
        self.address, self.dashboard = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard_port}"
        ports = [f"--port={port}", f"--dashboard-port={dashboard_port}", f"--ray-client-server-port={free_port()}"]
        super().__init__("--head", *ports, f"--include-dashboard={dashboard}", *arguments, **environment)
        wait_until(self._answers if dashboard else lambda: any(p.name() == "raylet" for p in self.family()))

    def _answers(self):
        with contextlib.suppress(OSError):
            token = {"Authorization": f"Bearer {(Path.home() / '.ray/auth_token').read_text()}"}
            request = urllib.request.Request(f"{self.dashboard}/api/v0/nodes", headers=token)
            return b"ALIVE" in urllib.request.urlopen(request, timeout=10).read()

    def add_node(self, number, *arguments, **environment):
        own = [f"--address={self.address}", f"--node-ip-address=127.0.0.{number}"]
        ports = [f"--min-worker-port={20000 + 1000 * number}", f"--max-worker-port={20999 + 1000 * number}"]
        node = Node(*own, *ports, *arguments, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1", **environment)
        wait_until(lambda: processes_named(node.process, "raylet/raylet"), 60)
        wait_until(
            lambda: f"127.0.0.{number}" in self.ask("[n['NodeManagerAddress'] for n in ray.nodes() if n['Alive']]")
        )
        return node

    def job(self, verb, *arguments, **options):
        program = [BIN / "ray", "job", verb, "--address", self.dashboard, *map(str, arguments)]
        return subprocess.run(program, capture_output=True, text=True, timeout=400, **options)

    def submit(self, *arguments, flags=(), **options):
        entry = ["--working-dir", ".", *flags, "--", "python", "-m", "orchestration", *arguments]
        return self.job("submit", *entry, **options)

    def drain(self, address):
        """Gives the node at an address a preemption notice."""
        node = self.ask(
            f"[n['NodeID'] for n in ray.nodes() if n['Alive'] and n['NodeManagerAddress'] == {address!r}][0]"
        )
        notice = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test", "--deadline-remaining-seconds=300"]
        subprocess.run(
            [BIN / "ray", "drain-node", f"--address={self.address}", f"--node-id={node}", *notice], check=True
        )

    def is_idle(self):
        """Nothing is reserved, and no actor of ours is left."""
        actors = "[a['ActorClassName'] for a in ray._private.state.actors().values() if a['State'] != 'DEAD']"
        left = self.ask(f"ray.cluster_resources().get('CPU') == ray.available_resources().get('CPU'), {actors}")
        print(left, file=sys.stderr)
        return left in ("True []", "True ['_AutoscalingCoordinatorActor']")  # Ray's own, one to a cluster

    def ask(self, expression):
        """Evaluates an expression in a driver of its own."""
        program = f"import ray; ray.init('{self.address}', logging_level='ERROR'); print({expression})"
        return subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60).splitlines()[-1]


def with_empty(folder, megabytes=1):
    """The start of a command line, under which the folder is a small, empty disk of its own."""
    mount = f'mount -t tmpfs -o size={megabytes}m none "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(Path(folder).absolute())]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user can't make a mount namespace")
    return prefix


def autoscaling_head(worker, most):
    """A head with two CPUs, whose autoscaler starts further nodes on this machine."""
    port, node_id = free_port(), "f" * 51 + "0" * 5
    provider = {"use_node_id_as_ip": True, "disable_node_updaters": True, "disable_launch_config_check": True}
    provider |= {"launch_multiple": True, "head_node_id": node_id, "gcs_address": f"127.0.0.1:{port}"}
    # Ray's wheel lacks the defaults file that its "fake_multinode" type needs.
    provider |= {"type": "external", "module": f"{FAKE_NODES}.FakeMultiNodeProvider"}
    kinds = {
        "ray.head.default": {"resources": {"CPU": 2}, "node_config": {}, "max_workers": 0},
        "worker": {"resources": worker | {"object_store_memory": 10**8}, "node_config": {}, "max_workers": most},
    }
    config = {"cluster_name": "fake", "max_workers": most, "provider": provider}
    config |= {"available_node_types": kinds, "head_node_type": "ray.head.default", "auth": {}, "file_mounts": {}}
    config |= {"cluster_synced_files": [], "idle_timeout_minutes": 5, "upscaling_speed": 1}
    stages = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    Path("autoscaler.yaml").write_text(json.dumps(config | {f"{stage}_commands": [] for stage in stages}))
    return Head(
        "--num-cpus=2",
        f"--autoscaling-config={Path('autoscaler.yaml').absolute()}",
        dashboard=False,
        port=port,
        AUTOSCALER_UPDATE_INTERVAL_S="1",
        RAY_FAKE_CLUSTER="1",
        RAY_enable_autoscaler_v2="1",
        RAY_CLOUD_INSTANCE_ID=node_id,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=node_id,
    )
