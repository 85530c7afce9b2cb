"""Times whole sweeps that fine-tune pretrained models or wait for their data, beside Optuna with a plain loop.

python benchmarks/fine_tuning.py --text FOLDER_OF_BOOKS [--cases ...] [--sides ...] [--scale 0.1]
"""

import argparse
import json
import multiprocessing
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import psutil

HERE = Path(__file__).resolve().parent
EPOCHS = 2
HEADS = {
    "optimizer.lr": {"loguniform": [1e-4, 1e-2]},
    "model.dropout": {"uniform": [0.05, 0.5]},
    "model.width": {"choice": [32, 64, 128]},
}
ADAPTERS = {
    "optimizer.lr": {"loguniform": [1e-4, 3e-3]},
    "model.rank": {"choice": [4, 8, 16]},
    "model.alpha": {"uniform": [8, 32]},
}


class Case(NamedTuple):
    trainable: str
    trials: int
    rows: int
    batch_size: int
    space: dict
    sides: str = "ours optuna"


CASES = {
    "frozen-minilm": Case("FrozenText", 32, 640, 32, HEADS, "ours optuna optuna-cached"),
    "jpeg": Case("Jpeg", 32, 1600, 32, HEADS),
    "lora": Case("Lora", 16, 40, 8, ADAPTERS),
    "frozen-resnet": Case("FrozenResnet", 32, 480, 32, HEADS),  # not used in tuning
}


def optuna_side(work, caches_by_hand):
    """One forked process for each core. A frozen encoder is loaded once in each, and only what is trained is saved."""
    import fine_tuning_cases
    import optuna
    import torch
    from mlflow import MlflowClient
    from optuna.storages.journal import JournalFileBackend, JournalStorage
    from peers import CORES, TRACKING, record
    from torch.utils.data import DataLoader, TensorDataset

    torch.set_num_threads(1)
    case = getattr(fine_tuning_cases, work["trainable"])()
    splits = case.data(SimpleNamespace(path=work["path"], rows=work["rows"]))
    first, parts = case.model(case.Model(), splits), [splits.train, splits.val]
    if caches_by_hand:
        batches = (list(DataLoader(part, work["batch_size"])) for part in parts)
        parts = [
            TensorDataset(torch.cat([first.features(*one[:-1]) for one in part]), torch.cat([one[-1] for one in part]))
            for part in batches
        ]
    MlflowClient(TRACKING)
    torch.optim.AdamW([torch.zeros(1)])  # its imports are then shared by the forks

    def new_model(values):
        settings = case.Model(**{key[6:]: value for key, value in values.items() if key.startswith("model.")})
        if not isinstance(first, fine_tuning_cases.HeadOn):
            return case.model(settings, splits)
        model = type(first)(first.encoder, first.head[0].in_features, settings)
        return model.head if caches_by_hand else model

    def objective(trial):
        torch.manual_seed(0)
        model, history = new_model(values := work["trials"][trial.number]), []
        trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
        optimizer = torch.optim.AdamW(trained.values(), values["optimizer.lr"], fused=True)
        for _ in range(EPOCHS):
            model.train()
            for batch in DataLoader(parts[0], work["batch_size"], shuffle=True):
                optimizer.zero_grad()
                case.loss(model, batch).backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                losses = [case.loss(model, batch).item() for batch in DataLoader(parts[1], work["batch_size"])]
            history.append({"val/loss": sum(losses) / len(losses)})
            torch.save({"model": trained, "optimizer": optimizer.state_dict()}, f"trial-{trial.number}.pt")
        record(TRACKING, values, history)
        return history[-1]["val/loss"]

    def optimise(count):
        storage = JournalStorage(JournalFileBackend("study.log"))
        optuna.create_study(storage=storage, study_name="sweep", load_if_exists=True).optimize(objective, count)

    count, fork = len(work["trials"]), multiprocessing.get_context("fork")
    processes = [fork.Process(target=optimise, args=[len(range(core, count, CORES))]) for core in range(CORES)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def program_for(side, case, path, folder):
    from orchestration.config.space import Range
    from orchestration.search.searchers import Random

    if side.startswith("ours"):
        work = {
            "trainable": f"{HERE}/fine_tuning_cases.py:{case.trainable}",
            "data": {"path": path, "rows": case.rows},
            "trainer": {"epochs": EPOCHS, "batch_size": case.batch_size},
            "search": {"algorithm": "random", "trials": case.trials, "space": case.space},
            "storage": ".",
        }
        options = {"ours-local": ["--local"], "ours-unshared": ["search.fuse=false"], "ours": []}[side]
        program = ["-m", "orchestration", "sweep", "work.json", *options]
    else:
        searcher = Random({key: Range.model_validate(values) for key, values in case.space.items()}, seed=0)
        work = case._asdict() | {"path": path, "trials": list(map(searcher.draw, range(case.trials)))}
        program = [__file__, "--be", side]
    Path(folder, "work.json").write_text(json.dumps(work))
    return [sys.executable, *program]


def time_side(side, case, path):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as printed:
        command, peak = program_for(side, case, path, folder), 0
        environment = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}
        began = time.perf_counter()
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=printed, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, *(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
            with suppress(psutil.TimeoutExpired):
                process.wait(1)
        seconds = time.perf_counter() - began
        printed.seek(0)
        with closing(sqlite3.connect(f"{folder}/mlflow.db")) as store:
            query = "select count(*), min(value) from metrics where key = 'val/loss' group by run_uuid"
            bests = [best for count, best in store.execute(query) if count >= EPOCHS]
        assert len(bests) >= case.trials, printed.read()
        disk = sum(path.stat().st_size for path in Path(folder).rglob("*"))
    return f"{seconds:6.1f} s, largest process {peak / 1e6:,.0f} MB, disk {disk / 1e6:,.0f} MB, best {min(bests):.4f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True, type=os.path.abspath)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sides", nargs="+")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rows")
    arguments = parser.parse_args()
    from fine_tuning_cases import write_photos

    for name in arguments.cases:
        case = CASES[name]._replace(rows=int(CASES[name].rows * arguments.scale))
        with tempfile.TemporaryDirectory() as photos:
            if has_photos := case.trainable in ("Jpeg", "FrozenResnet"):
                write_photos(photos, case.rows)
            for side in arguments.sides or case.sides.split():
                print(
                    f"{name:14} {side:14} {time_side(side, case, photos if has_photos else arguments.text)}", flush=True
                )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--be"]:
        optuna_side(json.loads(Path("work.json").read_text()), sys.argv[2] == "optuna-cached")
    else:
        main()
