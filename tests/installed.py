"""What install_check.sh does with each environment, which has no extras and no pytest."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

home = Path(sys.argv[1])
(home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # or Ray asks cloud metadata addresses
os.environ |= {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "RAY_TMPDIR": str(home.parent)}
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "ORCHESTRATION_STORAGE"):
    os.environ.pop(name, None)


def call(line, status=0):
    began = time.monotonic()
    done = subprocess.run(line.split(), capture_output=True, text=True, timeout=600)
    print(f"{time.monotonic() - began:5.1f} s  {line}", flush=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def accuracy(line):
    return json.loads(call(f"{line} --json"))["best"]["metrics"]["val/accuracy"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def answers(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


assert accuracy("orchestrate sweep digits") > 0.95
call("orchestrate init")
assert json.loads(Path("orchestration.schema.json").read_text())["required"] == ["trainable"]
Path("mine.py").write_text(Path("own_model.py").read_text().replace("nn.ReLU", "nn.GELU"))
Path("own_model.py").unlink()
Path("own_model.yaml").write_text(Path("own_model.yaml").read_text().replace("own_model.py", "mine.py"))
assert accuracy("orchestrate run own_model.yaml --local") > 0.9
call("orchestrate report own_model")
assert "needs the onnx extra" in call("orchestrate export own_model --format onnx", status=2)
assert "needs the graphs extra" in call("orchestrate check communities model.network=gat", status=2)

os.environ["RAY_AUTH_MODE"] = "token"
call("ray get-auth-token --generate")
port = free_port()
start = f"ray start --head --block --num-cpus=1 --port={free_port()} --dashboard-port={port}"
head = psutil.Popen(start.split(), stdout=subprocess.DEVNULL)
try:
    while not answers(port):
        assert head.poll() is None, "Ray didn't start"
        time.sleep(0.5)
    time.sleep(5)  # for the agent that runs jobs
    job = "orchestrate sweep own_model.yaml search.trials=2"
    call(f"ray job submit --address http://127.0.0.1:{port} --working-dir . -- {job}")
    assert accuracy(f"orchestrate status own_model --storage {home}/runs") > 0.9
finally:
    for process in [*head.children(recursive=True), head] if head.poll() is None else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
