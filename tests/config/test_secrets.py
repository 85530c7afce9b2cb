"""A token or password in any setting reaches the user's code, and nothing that is stored, logged or exported."""

import zipfile
from pathlib import Path

import pytest
from own_code import experiment
from support import run, sweep

import orchestration
from orchestration import InputError, credentials

CHECKING = """
    from pydantic import SecretStr

    class Own(Classifier):
        class Data(o.DataSettings):
            url: str = ""
            mirror: str = ""
            headers: dict = {}
            login: SecretStr | None = None

        class Model(o.Settings):
            hub_token: str = ""
            fails: bool = False

        def data(self, settings):
            login = settings.login and settings.login.get_secret_value()
            Path("seen").write_text(f"{settings.url} {settings.headers} {login}")
            return o.Splits(points(), info={"source": settings.url, "all": [settings.url, {"from": settings.mirror}]})

        def model(self, settings, data):
            assert settings.hub_token.startswith("quiet")
            o.log_artifact(settings.model_dump_json().encode(), "settings.json")
            if settings.fails:
                raise ConnectionError(f"401 for {settings.hub_token} at /bot{settings.hub_token}")
            return super().model(settings, data)
"""
SETTINGS = {
    "data": {
        "url": "https://me:quiet-1@rows.invalid/x?keyword=cats&access_token=quiet-2",
        "headers": {"Authorization": "Bearer quiet-3"},
        "mirror": "https://rows.invalid/bot/quiet-5/rows",
        "login": "quiet-4",
    },
    "model": {"hub_token": "quiet-5"},
    "tags": {"wandb_api_key": "quiet-6"},
}


def telling(*folders):
    found = []
    for path in (path for folder in folders for path in Path(folder).rglob("*") if path.is_file()):
        parts = map((archive := zipfile.ZipFile(path)).read, archive.namelist()) if zipfile.is_zipfile(path) else ()
        found += [path] * any(b"quiet-" in content for content in [path.read_bytes(), *parts])
    return found


@pytest.mark.slow
def test_secrets_reach_the_code_and_nothing_else(capsys, monkeypatch):
    search = {"space": {"model.fails": [False, True]}}
    result = sweep(experiment(CHECKING, **SETTINGS, search=search, mlflow={}))
    assert Path("seen").read_text().count("quiet-") == 4
    Path("seen").unlink()
    assert orchestration.evaluate(result.folder).metrics["val/loss"] == result.best.metrics["val/loss"]
    assert Path("seen").read_text().count("quiet-") == 4
    orchestration.report(result.folder)
    orchestration.export(result.folder, "exported/weights.safetensors")
    orchestration.export(result.folder, "exported/model")
    assert telling("runs", "exported") == []
    said = "".join(capsys.readouterr())
    assert ("401 for <secret>" in said, "quiet-" in said) == (True, False)

    Path("own.yaml").unlink()
    monkeypatch.setenv("ORCHESTRATION_SECRET_MODEL_HUB_TOKEN", "quiet-7")
    assert orchestration.evaluate(result.folder).metrics["val/loss"] == result.best.metrics["val/loss"]
    with pytest.raises(InputError, match=r"data\.url: had a secret, which wasn't saved"):
        sweep(f"{result.folder}/experiment.yaml")


def test_a_new_token_keeps_the_folder_and_another_query_does_not():
    def folder(query, token="quiet-5"):
        return run("own.yaml", {"data.url": f"https://rows.invalid/?{query}", "model.hub_token": token}).folder

    experiment(CHECKING, trainer={"epochs": 1})
    assert folder("keyword=cats&api_key=one") == folder("keyword=cats&api_key=two", "quiet-8")
    queries = ["keyword=cats", "keyword=dogs", "key=cats", "key=dogs", "key=Part-1", "key=Part-2"]
    assert len(set(map(folder, queries))) == len(queries)
    with pytest.raises(InputError, match="has credentials"):
        sweep("own.yaml", {"search.space.model.hub_token": ["quiet-1", "quiet-2"]})


@pytest.mark.parametrize(
    "settings",
    [
        {"password": 12345678},
        {"db": {"dbPassword": "12345678"}},
        {"token": "12345678"},
        {"comet_token": "12345678"},
        {"aws_secret_access_key": "a/12345678"},
        {"headers": {"X-Api-Key": "12345678"}},
        {"auth": ["me", "12345678"]},
        {"credentials": {"id": "12345678"}},
        {"dsn": "host=db user=me password=12345678"},
        {"arguments": "--epochs 3 --api-key 12345678"},
        {"arguments": ["--token", "12345678"]},
        {"api_key": 12345678},
        {"redis_pass": "x12345678"},
        {"password_db": "x-12345678"},
        {"dsn": "host=db password='12345678 and more'"},
        {"options": '{"retries": 2, "api_key": "12345678"}'},
        {"headers": ["Authorization: Basic 12345678"]},
        {"variables": [{"name": "HF_TOKEN", "value": "12345678"}]},
        {"notify": "https://hooks.slack.com/services/T0/B0/12345678abcdefgh"},
        {"identity": "-----BEGIN PRIVATE KEY-----\n12345678abcdefghij\n-----END PRIVATE KEY-----"},
        {"note": "hf_12345678abcdefghijklmnop"},
        {"url": "s3://id:ab/12345678@bucket/rows"},
        {"url": "https://store.invalid/rows?X-Amz-Signature=12345678&v=2"},
    ],
)
def test_secrets_are_known_by_name_or_shape(settings):
    hidden = credentials.scrubbed(settings)
    assert "12345678" not in str(hidden)
    assert (credentials.scrubbed(hidden), credentials.restored(hidden, settings)) == (hidden, settings)


def test_what_only_sounds_like_a_secret_stays():
    settings = {
        "pad_token": "padding",
        "sentinel_token": "<extra_id_0>",
        "max_tokens": 512,
        "tokenizer": "bert-base-uncased",
        "label_key": "label_2020",
        "keyword": "cats2020",
        "forward_pass": "twice",
        "token_pattern": "[a-z]+",
        "token_pooling": "mean_of_last",
        "password_column": "col_12",
        "prompt": "Give the next token: something",
        "credentials": "account.json",
        "url": "http://rows.invalid:8080/model@v2?design=a1&sort_key=name&monkey=1",
    }
    assert credentials.scrubbed(settings) == settings
