"""An earlier result is given only for the same code and data, and the same command always finds its folder."""

import json
import os
import subprocess
import sys
import textwrap
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from own_code import BASE, experiment
from support import run, starts, sweep

from orchestration import InputError
from orchestration.planning import inputs

SCALED = """
    import {module}

    class Own(Classifier):
        def loss(self, model, batch):
            return {module}.SCALE * super().loss(model, batch)
"""
FROZEN = {"optimizer": {"lr": 0.0}, "trainer": {"epochs": 1}}


def loss(**options):
    return run("own.yaml", **options).best.metrics["val/loss"]


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)


@pytest.fixture(params=["all items", "some items"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(inputs, "SECONDS_FOR_ALL_ITEMS", 1e3 if request.param == "all items" else 0.0)


def test_an_edit_that_keeps_the_size_and_the_time_runs():
    experiment(SCALED.format(module="factor"), **FROZEN)
    losses = []
    for scale in (1, 3):
        Path("factor.py").write_text(f"SCALE = {scale}")
        os.utime("factor.py", (1e9, 1e9))
        losses.append(loss())
    assert losses[1] == pytest.approx(3 * losses[0])


def test_an_editable_package_with_a_finder_of_its_own_is_hashed_and_saved():
    class EditableFinder:
        """As setuptools installs for a flat layout."""

        def find_spec(self, name, path=None, target=None):
            from importlib.util import spec_from_file_location

            return spec_from_file_location(name, package / "__init__.py") if name == "flat_package" else None

    (package := Path("elsewhere/flat_package").absolute()).mkdir(parents=True)
    (package / "__init__.py").write_text("from .numbers import SCALE")
    sys.meta_path.append(EditableFinder())
    experiment(SCALED.format(module="flat_package"), **FROZEN)
    results = []
    for scale in (1, 2):
        (package / "numbers.py").write_text(f"SCALE = {scale}")
        results.append(run("own.yaml"))
    assert results[1].best.metrics["val/loss"] == pytest.approx(2 * results[0].best.metrics["val/loss"])
    assert Path(results[0].folder, "code/flat_package/numbers.py").read_text() == "SCALE = 1"


def test_a_package_that_an_installed_one_imports_counts(capsys):
    (installed := Path("lib/site-packages").absolute()).mkdir(parents=True)
    (installed / "outer_package.py").write_text("from inner_package import SCALE")
    sys.path.append(str(installed))
    experiment(SCALED.format(module="outer_package"), **FROZEN)
    losses = []
    for scale in (1, 10, 1):
        (installed / "inner_package.py").write_text(f"SCALE = {scale}")
        losses.append(loss())
    assert losses == pytest.approx([losses[0], 10 * losses[0], losses[0]])
    assert len(starts()) == 2
    assert "the code (inner_package)" in capsys.readouterr().out


@pytest.mark.slow
def test_a_rebuilt_wheel_of_the_same_version_is_installed_again(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    wheel, losses = "rebuilt-1.0-py3-none-any.whl", []
    experiment(SCALED.format(module="rebuilt"), environment={"pip": [wheel]}, **FROZEN)
    for scale in (1, 5):
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr("rebuilt.py", f"SCALE = {scale}")
            archive.writestr("rebuilt-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: rebuilt\nVersion: 1.0\n")
            archive.writestr("rebuilt-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            archive.writestr("rebuilt-1.0.dist-info/RECORD", "")
        losses.append(loss())
    assert losses[1] == pytest.approx(5 * losses[0])


@pytest.mark.slow
def test_a_notebooks_class_is_known_by_its_code_and_the_globals_that_it_uses():
    experiment(trainable="__main__.Own", **FROZEN)
    cells = """
        def scale():
            return SCALE

        class Own(Classifier):
            class Model(o.Settings):
                unused: int = 1

            def loss(self, model, batch):
                return scale() * super().loss(model, batch)

        def train():
            folders.append(o.run("own.yaml", local=True).folder)

        folders, SCALE = [], 1
        train(), train()
        SCALE = 2
        train()
        def scale():
            return SCALE + 1
        train()
        print(len(set(folders)))
    """
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", BASE + textwrap.dedent(cells)], capture_output=True, text=True)
        assert done.stdout.splitlines()[-1] == "3", done.stderr
        assert len(starts()) == 3


DATA_SETS = {
    "a file for each item": """
        def __getitem__(self, row):
            return torch.from_numpy(np.load(f"items/{row % 3}/{row}.npy")), row % 2
    """,
    "listed files that compiled code reads": """
        def __init__(self):
            self.files = [Path(f"items/{row % 3}/{row}.npy").absolute() for row in range(200)]

        def __getitem__(self, row):
            content = pyarrow.OSFile(str(self.files[row])).read()
            return torch.tensor(np.frombuffer(content[-12:], np.float32)), row % 2
    """,
    "unlisted files that compiled code reads": """
        def __getitem__(self, row):
            content = pyarrow.OSFile(f"items/{row % 3}/{row}.npy").read()
            return torch.tensor(np.frombuffer(content[-12:], np.float32)), row % 2
    """,
    "a random choice that leaves the file's values out": """
        def __getitem__(self, row):
            values = torch.from_numpy(np.load(f"items/{row % 3}/{row}.npy"))
            return values if torch.rand(()) < 0.01 else torch.ones(3), row % 2
    """,
    "a wrapper": """
        def __init__(self):
            self.parts = {"inner": torch.utils.data.ConcatDataset([TensorDataset(everything(), torch.arange(200) % 2)])}

        def __getitem__(self, row):
            return self.parts["inner"][row]
    """,
    "an unseeded generator for each item": """
        def __init__(self):
            self.values = everything()

        def __getitem__(self, row):
            return self.values[row] + np.random.default_rng().normal(), row % 2
    """,
    "a generator that it holds": """
        def __init__(self):
            self.values, self.generator = everything().numpy(), np.random.default_rng()

        def __getitem__(self, row):
            return torch.tensor(self.values[row]) + self.generator.normal(), row % 2
    """,
}


def data_set(methods):
    return experiment(
        textwrap.dedent("""
            import pyarrow

            def everything():
                read = (pyarrow.OSFile(f"items/{row % 3}/{row}.npy").read()[-12:] for row in range(200))
                return torch.tensor(np.frombuffer(b"".join(read), np.float32)).reshape(200, 3)

            class Own(Classifier):
                def data(self, settings):
                    return Items()

            class Items(Dataset):
                def __len__(self):
                    return 200
        """)
        + textwrap.indent(textwrap.dedent(methods), "    "),
        **FROZEN,
    )


def save_item(row, value):
    Path(f"items/{row % 3}").mkdir(parents=True, exist_ok=True)
    np.save(f"items/{row % 3}/{row}.npy", np.full(3, value, np.float32))


@pytest.mark.parametrize("kind", DATA_SETS)
@pytest.mark.slow
def test_a_change_to_any_one_item_gets_a_new_folder(kind, either_way):
    for row in range(200):
        save_item(row, row / 200)
    folders = [run(data_set(DATA_SETS[kind])).folder]
    for row in (1, 2, 101):
        assert run("own.yaml").folder == folders[-1]
        save_item(row, -1)
        folders.append(run("own.yaml").folder)
    assert len(set(folders)) == 4 == len(starts())


def test_changed_items_are_not_resumed_continued_or_taken_over(capsys):
    for row in range(200):
        save_item(row, row / 200)
    search = {"search.space.seed": [0, 1]}
    first, swept = run(data_set(DATA_SETS["a file for each item"])), sweep("own.yaml", search)
    save_item(1, -1)
    with pytest.raises(InputError, match="the data's items"):
        run("own.yaml", resume=first.folder)
    with pytest.raises(InputError, match="other data"):
        run("own.yaml", {"trainer.resume_from": first.folder, "trainer.epochs": 2})
    sweep("own.yaml", search | {"search.start_from": swept.folder})
    assert "guide the search" in capsys.readouterr().out


READERS = {
    "Python": 'float(Path("scale.txt").read_text())',
    "safetensors": 'load_file("scale.safetensors")["scale"].item()',
    "pyarrow": 'pq.read_table(source=Path("scale.parquet"))["scale"][0].as_py()',
}


@pytest.mark.parametrize("where", ["import", "data", "model", "loss"])
@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
@pytest.mark.slow
def test_a_file_that_the_code_reads_counts_and_one_that_it_writes_does_not(where, reader):
    code = f"""
        import pyarrow as pa, pyarrow.parquet as pq
        from safetensors.torch import load_file

        def read(when):
            with open("log.txt", "a") as log:
                log.write(when)
            Path("log.txt").read_text()
            pq.write_table(pa.table({{"noise": [os.urandom(4)]}}), "cache.parquet")
            pq.read_table("cache.parquet")
            return {reader} if when == {where!r} else 1

        SCALE = read("import")

        class Own(Classifier):
            def data(self, settings):
                self.scale = SCALE * read("data")
                return points()

            def model(self, settings, data):
                self.scale *= read("model")
                return super().model(settings, data)

            def loss(self, model, batch):
                return self.scale * read("loss") * super().loss(model, batch)
    """
    experiment(code, **FROZEN)
    losses = []
    for scale in (1, 1, 4, 4):
        Path("scale.txt").write_text(str(scale))
        safetensors.numpy.save_file({"scale": np.array([scale])}, "scale.safetensors")
        pq.write_table(pa.table({"scale": [scale]}), "scale.parquet")
        losses.append(loss())
    assert (losses, len(starts())) == (pytest.approx([losses[0]] * 2 + [4 * losses[0]] * 2), 2)


def test_items_from_a_server_are_compared_or_else_not_taken_on_trust(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(served).encode())

        def log_message(self, *_):
            pass

    served = [1.0, 2.0, 3.0]
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        data_set(f"""
            def __getitem__(self, row):
                import json, urllib.request
                url = "http://127.0.0.1:{server.server_port}"
                values = json.load(urllib.request.urlopen(url)) if row < 2 else [0.0] * 3
                return torch.tensor(values), row % 2
        """)
        monkeypatch.setattr(inputs, "SECONDS_FOR_ALL_ITEMS", 0.0)
        first = run("own.yaml")
        with pytest.raises(InputError, match="come over the network"):
            run("own.yaml")
        monkeypatch.setattr(inputs, "SECONDS_FOR_ALL_ITEMS", 1e3)
        assert run("own.yaml", resume=first.folder).folder == run("own.yaml").folder == first.folder
        served[0] = 5.0
        assert run("own.yaml").folder != first.folder
        server.shutdown()


def test_a_data_set_that_changes_its_tensor_in_place_is_told_so(capsys):
    data_set("""
        def __init__(self):
            self.values = torch.ones(200, 3)

        def __getitem__(self, row):
            return self.values[row].mul_(1.5), row % 2
    """)
    assert run("own.yaml").folder == run("own.yaml").folder
    said = capsys.readouterr().out
    assert ("values) in place" in said, "random generator" in said) == (True, False)


@pytest.mark.slow
def test_files_that_collate_reads_count_and_an_unreadable_item_fails_only_the_trial(either_way):
    code = """
        class Own(Classifier):
            def data(self, settings):
                return TensorDataset(torch.arange(200))

            def collate(self, samples):
                rows = [int(row) for row, in samples]
                values = np.stack([np.load(f"items/{row % 3}/{row}.npy") for row in rows])
                return torch.tensor(values), torch.tensor(rows) % 2
    """
    for row in range(200):
        save_item(row, row / 200)
    first = run(experiment(code, **FROZEN))
    assert run("own.yaml").folder == first.folder
    Path("items/1/1.npy").write_text("torn")
    second = run("own.yaml")
    assert (second.folder != first.folder, second.state) == (True, "failed")
