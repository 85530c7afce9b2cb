"""What MLflow's runs claim, in SQLite and on a server that may be slow or refuse things."""

import http.client
import http.server
import io
import json
import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from support import command, free_port, journal, run, scripted, search, sweep
from tracking import assert_mirrored, mlflow_server, runs_of

from orchestration import InputError
from orchestration.records.folder import Folder
from orchestration.records.mirror import Mirror
from orchestration.records.mlflow_client import ClientStore
from orchestration.records.mlflow_sqlite import SqliteStore
from orchestration.records.summary import MlflowRun
from orchestration.records.weights_file import write_weights


@pytest.fixture(scope="module")
def server_port(offline_environment, tmp_path_factory):
    with mlflow_server(port := free_port(), tmp_path_factory.mktemp("server")):
        yield port


@pytest.fixture
def proxy(server_port):
    """In front of the server. Its `rule` may answer a request with a status and a body, or hold it up."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            front.requests.append((self.command, self.path))
            if not (answer := front.rule(self.command, self.path, body)):
                with closing(http.client.HTTPConnection("127.0.0.1", server_port)) as connection:
                    connection.request(self.command, self.path, body, dict(self.headers))
                    answer = (response := connection.getresponse()).status, response.read()
            self.send_response(answer[0])
            self.send_header("Content-Length", str(len(answer[1])))
            self.end_headers()
            self.wfile.write(answer[1])

        do_GET = do_POST = do_PUT = answer

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as front:
        front.rule, front.requests, front.uri = lambda *_: None, [], f"http://127.0.0.1:{front.server_port}"
        threading.Thread(target=front.serve_forever, daemon=True).start()
        yield front
        front.shutdown()


def synced(result, uri=None):
    mirror = Mirror(Folder(result.folder), uri or f"sqlite:///{Path('store/mlflow.db').absolute()}")
    try:
        mirror.sync(writer_is_gone=True)
    finally:
        result.mlflow = MlflowRun(uri=mirror.uri, run_id=mirror.parent.id)
    return mirror


def every_row(path):
    """With each run's name in place of its id."""
    with closing(sqlite3.connect(path)) as database:
        rows = [row for row in database.iterdump() if not row.startswith('INSERT INTO "experiments"')]
        rows += map(str, database.execute("SELECT experiment_id, name, artifact_location FROM experiments"))
        text = "\n".join(row for row in rows if "trial_files" not in row).replace(str(path.parent), "")
        for run_id, name in database.execute("SELECT run_uuid, name FROM runs"):
            text = text.replace(run_id, name)
    return sorted(text.splitlines())


def test_rows_written_in_sql_are_those_that_mlflows_client_writes(toy):
    code = toy.with_suffix(".py")
    odd = "log={'a?': float('nan'), 'b': float('inf'), 'c': -float('inf')}"
    code.write_text(code.read_text().replace('log={"row": rows.float().mean()}', odd))
    overrides = search({"optimizer.lr": [0.03, 1e-5], "model.fail_at": [999, 25]}, scheduler="asha")
    overrides |= {"tags": {"mlflow.runName": "mine", "mlflow.user": "me", "é": "'"}, "data.test_rows": 9}
    ours, theirs = Path("ours/mlflow.db").absolute(), Path("theirs/mlflow.db").absolute()
    for trials in (1, 4):
        result = sweep(toy, overrides | {"search.trials": trials, "search.algorithm": "grid"})
        assert type(synced(result, f"sqlite:///{ours}").store) is SqliteStore
        assert type(synced(result, f"sqlite:///{theirs}?timeout=20").store) is ClientStore
        assert every_row(ours) == every_row(theirs)
    assert result.trials.failed
    assert sum('"metrics"' in row for row in every_row(ours)) > 50


def test_a_store_with_other_tables_is_left_to_mlflows_client(toy):
    result = run(toy, {"trainer.steps": 1})
    synced(result)
    with closing(sqlite3.connect("store/mlflow.db")) as database:
        database.execute("ALTER TABLE runs ADD COLUMN newer TEXT")
    assert type(synced(result).store) is ClientStore
    assert_mirrored(result)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.slow
def test_the_parent_has_the_winners_settings_also_after_another_has_won(toy, request, is_remote):
    uri = request.getfixturevalue("proxy").uri if is_remote else None
    overrides = scripted([0], [3, 1], algorithm="grid") | {"name": "winners", "model.free.offset": 7}
    overrides["search"]["space"]["model.dropout"] = {"choice": [0.25], "when": {"model.free.offset": 3}}
    overrides["model.free"] |= {"offset": overrides.pop("model.free.offset")}
    parents = []
    for trials, offset, dropout in [(1, "3", "0.25"), (2, "1", "0.0")]:
        synced(result := sweep(toy, overrides | {"search.trials": trials}), uri)
        client, parent, children = runs_of(result)
        assert (parent.data.params["model.free.offset"], parent.data.params["model.dropout"]) == (offset, dropout)
        assert (parent.data.metrics["val/loss"], len(children)) == (float(offset), trials)
        parents.append(parent)
    assert "best.model.dropout" not in parent.data.tags
    earlier = client.get_run(parents[0].info.run_id)
    assert (earlier.info.run_id != parent.info.run_id) == is_remote
    assert earlier.data.metrics["val/loss"] == float(earlier.data.params["model.free.offset"])


def test_a_sweep_without_a_winner_claims_no_value_of_a_searched_key(toy):
    synced(result := sweep(toy, search({"model.fail_at": [0], "optimizer.lr": [0.1, 0.2]})))
    params = runs_of(result)[1].data.params
    assert "model.width" in params
    assert not {"optimizer.lr", "model.fail_at"} & set(params)


def test_runs_have_their_own_times_however_late_they_are_sent(toy):
    overrides = search({"model.width": [2, -1]}) | {"trainer.steps": 1}  # the second fails before it starts
    result = sweep(toy, overrides)
    first, last = Folder(result.folder).manifest["created"], journal()[-1]["time"]
    synced(sweep(toy, overrides))  # with nothing left to train
    synced(result)
    _, parent, children = runs_of(result)
    assert len(children) == 2
    for info in (own.info for own in [parent, *children.values()]):
        assert int(first * 1000) <= info.start_time <= info.end_time <= last * 1000


def test_the_uploaded_weights_lack_the_optimizers_state_and_start_another_run(toy):
    wide = {"model.width": 20_000, "trainer.steps": 2}
    synced(result := run(toy, wide))
    [uploaded] = Path("store").rglob("*.pt")
    assert uploaded.stat().st_size < 0.4 * Path(result.best.checkpoint).stat().st_size
    frozen = run(toy, wide | {"trainer.pretrained": str(uploaded), "optimizer.lr": 0})
    assert frozen.best.metrics["val/loss"] == result.best.metrics["val/loss"]
    with pytest.raises(InputError, match=r"use trainer\.pretrained"):
        run(toy, wide | {"trainer.resume_from": str(uploaded), "trainer.steps": 4})


def test_any_tensors_survive_the_removal_of_the_optimizers_state():
    shared = torch.randn(4, 6)
    kept = {
        "model": torch.nn.BatchNorm1d(3).state_dict(),
        "views": [shared.T, shared[1:], torch.nn.Parameter(shared.bfloat16()), torch.eye(3).to_sparse()],
    }
    plain = {"info": {"é": b"\xff", "size": torch.Size([2]), "kind": torch.half, "seen": {1}, "counts": Counter("ab")}}
    torch.save(kept | plain | {"optimizers": [torch.ones(10**5), shared]}, whole := io.BytesIO())
    write_weights(whole, smaller := io.BytesIO())
    loaded = torch.load(io.BytesIO(smaller.getvalue()), weights_only=True)
    assert loaded.pop("info") == plain["info"]
    torch.testing.assert_close(loaded, kept, rtol=0, atol=0)
    assert loaded["model"]._metadata == kept["model"]._metadata
    assert len(smaller.getvalue()) < 10**4


@pytest.mark.slow
def test_what_a_server_refuses_holds_up_nothing_else_and_is_sent_later(toy, proxy):
    def refuse(method, path, body):
        if method == "PUT" and "theirs.txt" in path:
            return 413, b"too large"
        if b'"trial-0001"' in body and path.endswith("runs/create"):
            return 400, json.dumps({"error_code": "INVALID_PARAMETER_VALUE", "message": "not this one"}).encode()
        return None

    overrides = {"name": "refusals", "trainable": "project/logging_toy.py:Logging"} | search({"model.width": [3, 4, 5]})
    result, proxy.rule = sweep(toy, overrides), refuse
    with pytest.raises(Exception, match=r"3 parts weren't sent, such as trial 1: .*not this one"):
        synced(result, proxy.uri)
    client, parent, children = runs_of(result)
    assert {own.info.status for own in [parent, *children.values()]} == {"FINISHED"}
    assert all("val/loss" in children[trial].data.metrics for trial in (0, 2))
    assert Path(client.download_artifacts(children[2].info.run_id, "notes/ours.txt", ".")).read_text() == "ours 5"

    proxy.rule = lambda *_: None
    synced(result, proxy.uri)
    assert_mirrored(result)
    assert Path(client.download_artifacts(children[2].info.run_id, "theirs.txt", ".")).read_text() == "theirs 5"
    proxy.requests.clear()
    synced(result, proxy.uri)
    assert [path for method, path in proxy.requests if method != "GET" and "search" not in path] == []


@pytest.mark.slow
def test_an_upload_may_outlast_the_timeout_and_its_run_has_ended_before_it(toy, proxy, server_port, monkeypatch):
    def stall(method, path, body):
        if method == "PUT" and path.endswith("best.pt"):
            run_id = path.split("/")[-4]
            states.append(MlflowClient(f"http://127.0.0.1:{server_port}").get_run(run_id).info.status)
            time.sleep(6)

    run(toy, {"name": "slow", "trainer.steps": 1})
    states, proxy.rule = [], stall
    monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.uri)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "5")
    command("sync", "slow")
    assert states == ["FINISHED"]


@pytest.mark.parametrize(
    ("me", "chosen", "expected"),
    [
        ((200, b'{"userName": "a@example.invalid"}'), None, "/Users/a@example.invalid/toy"),
        ((403, b"{}"), None, "/Shared/toy"),
        ((403, b"{}"), "/Teams/vision/x", "/Teams/vision/x"),
    ],
)
@pytest.mark.slow
def test_on_databricks_the_experiment_is_a_path(toy, proxy, monkeypatch, me, chosen, expected):
    result = run(toy, {"trainer.steps": 1, "mlflow.experiment": chosen})
    proxy.rule = lambda method, path, body: path.endswith("/scim/v2/Me") and me
    for name, value in {"HOST": proxy.uri, "TOKEN": "x"}.items():
        monkeypatch.setenv(f"DATABRICKS_{name}", value)
    monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")
    mirror = Mirror(Folder(result.folder), "databricks")
    mirror._connect()  # the server behind this stand-in has another way to take artifacts
    client = MlflowClient(proxy.uri)
    assert client.get_experiment(client.get_run(mirror.parent.id).info.experiment_id).name == expected
