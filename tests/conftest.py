import gc
import json
import os
import secrets
import shutil
import signal
import tempfile
import weakref
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

import pretrained  # noqa: E402, F401  # finds the downloaded models, before anything imports huggingface_hub
from support import PROJECTS  # noqa: E402

from orchestration import torchscript  # noqa: E402

torchscript.restore_class_decorators()  # some tests import MONAI and PyTorch Geometric themselves

# A shell starts its background jobs with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

# test_gpu_check.py runs these, since their stand-in for a GPU changes torch for the whole process.
collect_ignore = [] if os.environ.get("ORCHESTRATION_TEST_DEVICE") else ["gpu"]

_LONGEST = (
    "separate_hosts",
    "gpu_check",
    "private_ray",
    "nodes",
    "jobs",
    "actors",
    "feature_check",
    "kills",
    "mlflow",
    "fusion",
    "walkthrough",
)


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no process is left alone with one at the end."""
    places = {f"test_{name}": place for place, name in enumerate(_LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session", autouse=True)
def offline_environment(tmp_path_factory):
    """Whatever Ray or MLflow the tests start stays on loopback and contacts nothing."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    (home / ".ray").mkdir()
    (home / ".ray/auth_token").write_text(secrets.token_hex(32))
    # A job joins the latest cluster in Ray's temporary folder, whose path has to be short enough for sockets.
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch,
    ):
        for name, value in {
            "HOME": str(home),
            "XDG_CACHE_HOME": str(home / ".cache"),
            "RAY_TMPDIR": scratch,
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
        }.items():
            patch.setenv(name, value)
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("startup")), prepend=os.pathsep)
        for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "ORCHESTRATION_STORAGE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # an earlier test may have changed it


@pytest.fixture
def toy(tmp_path):
    return shutil.copytree(PROJECTS / "toy", tmp_path / "project") / "toy.yaml"


@pytest.fixture
def sequences(tmp_path):
    return shutil.copytree(PROJECTS / "sequences", tmp_path / "sequences") / "experiment.yaml"


@pytest.fixture
def existing(tmp_path):
    shutil.copytree(PROJECTS / "existing", tmp_path, dirs_exist_ok=True)


@pytest.fixture
def strike(tmp_path, monkeypatch):
    """Makes the toy trainable do something drastic before a step, once."""

    def arrange(step, action, rank=""):
        monkeypatch.setenv("TOY_STRIKE", f"{step} {action} {tmp_path}/struck-{step}-{action} {rank}")

    return arrange


@pytest.fixture
def batches(monkeypatch):
    """The rows of each training batch since the last call."""
    log = Path("batches").absolute()
    monkeypatch.setenv("TOY_BATCHES", str(log))

    def take():
        lines = log.read_text().splitlines()
        log.unlink()
        return list(map(json.loads, lines))

    return take


@pytest.fixture
def models_alive(monkeypatch):
    """For each toy model that is built, how many earlier ones are still alive. Automatic collection is off."""
    from orchestration.runners.trainable.cohort_builder import CohortBuilder

    build, weights, alive = CohortBuilder.build, [], []

    def noting(builder, member):
        alive.append(sum(weight() is not None for weight in weights))
        weights.append(weakref.ref((run := build(builder, member)).model[0].weight))
        return run

    monkeypatch.setattr(CohortBuilder, "build", noting)
    gc.disable()
    yield alive
    gc.enable()


@pytest.fixture(scope="session")
def htru2():
    path = Path(os.environ.get("ORCHESTRATION_TEST_DATA", "absent"), "htru2", "HTRU_2.csv")
    if not path.is_absolute() or not path.exists():
        pytest.skip("set ORCHESTRATION_TEST_DATA to an absolute folder that holds htru2/HTRU_2.csv")
    return path
