"""Hosts with networks, names and disks of their own, which share only an S3 server and an MLflow server."""

import contextlib
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from clusters import Node
from stores import s3_server
from support import as_arguments, free_port, history, journal, result_of, run, search, start, sweep, wait_until
from tracking import assert_mirrored, mlflow_server

pytestmark = pytest.mark.slow

HEAD = "192.0.2.1"  # a range for examples, in a network that leads nowhere else
OWN_NETWORK = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def test_separate_hosts_in_a_network_of_their_own():
    probe = [*OWN_NETWORK, "sh", "-c", "ip link add one type veth peer name two && ip link add switch type bridge"]
    if sys.platform != "linux" or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this user can't make network namespaces with links and a bridge")
    inner = [sys.executable, "-m", "pytest", "-q", "-x", "-o", "python_functions=inside_*", __file__]
    inner += ["--basetemp=inner", "-p", "no:cacheprovider"]
    done = subprocess.run([*OWN_NETWORK, *inner], capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def worker_host(number, address, hidden):
    """A Ray node that can't see the `hidden` folders."""
    own_disks = " && ".join(f"mount -t tmpfs none {folder}" for folder in hidden)
    setup = f"""
        {own_disks} && cd / && hostname host-{number} && ip link set lo up
        ip link add wire type veth peer name port{number} netns {os.getpid()}
        ip address add 192.0.2.{number}/24 dev wire && ip link set wire up
        exec "$@"
    """
    within = ["unshare", "--net", "--uts", "--mount", "sh", "-ec", setup, "sh"]
    with Node(f"--address={address}", f"--node-ip-address=192.0.2.{number}", "--num-cpus=1", within=within):
        wait_until(lambda: not subprocess.run(["ip", "link", "show", f"port{number}"], capture_output=True).returncode)
        ip(f"link set port{number} master switch up")
        yield


@pytest.fixture(scope="module")
def cluster(offline_environment, tmp_path_factory):
    for words in ("link set lo up", "link add switch type bridge", f"address add {HEAD}/24 dev switch"):
        ip(words)
    ip("link set switch address 02:00:00:00:00:01 up")  # or it would change as hosts are unplugged
    port, hidden = free_port(), [tmp_path_factory.getbasetemp(), os.environ["RAY_TMPDIR"]]
    quick_to_notice = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "3000"}
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1")
        patch.setenv("RAY_AUTH_TOKEN", (Path.home() / ".ray/auth_token").read_text())
        head = ["--head", f"--port={port}", f"--node-ip-address={HEAD}", "--num-cpus=0", "--include-dashboard=false"]
        stack.enter_context(Node(*head, **quick_to_notice))
        store = stack.enter_context(s3_server(HEAD))
        for number in (2, 3):
            stack.enter_context(worker_host(number, f"{HEAD}:{port}", hidden))
        yield f"{HEAD}:{port}", store


def inside_one_trial_spans_two_hosts(toy, cluster):
    """Their names don't resolve, so gloo has to be told which interface to use."""
    address, store = cluster
    overrides = ["resources.workers=2", "resources.gpus=0", "trainer.val_batch_size=8"]
    wait_for_nodes = "while len(ray.nodes()) < 3: time.sleep(0.5)"
    subprocess.run([sys.executable, "-c", f"import ray, time; ray.init({address!r})\n{wait_for_nodes}"], timeout=300)
    result_of("run", toy, *overrides, f"storage={store.uri('spanning')}", "--address", address)
    store.download("spanning", "copy")
    expected = run(toy, {"trainer.val_batch_size": 8})
    torch.testing.assert_close(history(result_of("status", "toy", "--storage", "copy")), history(expected))


def inside_a_host_is_cut_off_and_comes_back_and_nothing_is_lost_or_doubled(toy, cluster):
    address, store = cluster
    overrides = search({"seed": list(range(6))}) | {"model.dropout": 0.2, "trainer.epochs": 6}
    expected = sweep(toy, overrides | {"storage": "local"})
    overrides |= {"model.pause": 0.04, "storage": store.uri("cut")}
    overrides |= {"mlflow": {"enabled": True, "uri": f"http://{HEAD}:{(port := free_port())}"}}

    def events():
        time.sleep(0.3)  # the server has better things to do
        store.download("cut", "seen", only="/journal/")
        return journal("seen")

    def half_done_on_third_host():
        seen = events()
        hosts = {event["trial"]: event["started"]["host"] for event in seen if "started" in event}
        saves = Counter(event["trial"] for event in seen if "checkpoint" in event)
        return [trial for trial, host in hosts.items() if host == "host-3" and 1 <= saves[trial] <= 3]

    with mlflow_server(port, host=HEAD):
        with start("sweep", toy, *as_arguments(overrides), "--address", address) as sweeping:
            [stranded] = wait_until(half_done_on_third_host, 300)
            ip("link set port3 nomaster")
            wait_until(lambda: sum("started" in e and e["trial"] == stranded for e in events()) == 2, 300)
            ip("link set port3 master switch")
            output = sweeping.communicate()[0]
        assert sweeping.returncode == 0, output
        store.download("cut", "copy")
        result = result_of("status", "toy", "--storage", "copy")
        assert history(result) == history(expected)
        assert_mirrored(result)

    starts = [event for event in journal("copy") if "started" in event]
    first, second = (event for event in starts if event["trial"] == stranded)
    assert (first["started"]["host"], second["started"]["host"], second["step"] > 0) == ("host-3", "host-2", True)
    assert (len(starts), output.count("lost its worker")) == (7, 1)
    assert Counter(event["trial"] for event in journal("copy") if "ended" in event) == Counter(range(6))
