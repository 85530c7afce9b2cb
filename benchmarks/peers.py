"""The same sweep with other tools: `python peers.py PEER WORK.json`, in an empty folder.

Each validates and checkpoints every epoch, and has every epoch's metrics in MLflow when it exits.
"""

import functools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import networks
import torch
from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from torch.nn import functional as F

TRACKING = f"sqlite:///{Path.cwd()}/mlflow.db"
CORES = len(os.sched_getaffinity(0))


def load(work: dict[str, Any]) -> list[torch.Tensor]:
    if work["network"] == "htru2":
        return networks.htru2(work["path"])
    return networks.fashion_mnist(work["path"], flat=work["network"] == "mlp")


def epochs(
    work: dict[str, Any], data: list[torch.Tensor], trial: dict[str, float], tuned: bool = False
) -> Iterator[Any]:
    """A plain loop over tensors in memory. Yields each epoch's metrics and state."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    inputs, labels, val_inputs, val_labels = data
    if work["network"] == "cnn":
        model = networks.cnn().to(memory_format=torch.channels_last if tuned else torch.contiguous_format)
    else:
        model = networks.mlp(inputs.shape[1], work["hidden"], int(labels.max()) + 1, trial.get("model.dropout", 0))
    model.to(labels.device)
    torch.backends.cudnn.benchmark = tuned
    torch.backends.cuda.matmul.allow_tf32 = work["precision"] == "tf32"
    rates = {"lr": trial["optimizer.lr"], "weight_decay": trial["optimizer.weight_decay"]}
    optimizer = torch.optim.AdamW(model.parameters(), **rates, fused=tuned or None)
    for _ in range(work["epochs"]):
        model.train()
        total = 0.0
        for rows in torch.randperm(len(labels), device=labels.device).split(work["batch_size"]):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs.index_select(0, rows)), labels.index_select(0, rows))
            loss.backward()
            optimizer.step()
            total += (loss.item() if loss.is_cpu else loss.detach()) * len(rows)
        model.eval()
        with torch.no_grad():
            logits = torch.cat([model(part) for part in val_inputs.split(work["val_batch_size"])])
        metrics = {
            "train/loss": float(total) / len(labels),
            "val/loss": F.cross_entropy(logits, val_labels).item(),
            "val/accuracy": (logits.argmax(1) == val_labels).float().mean().item(),
        }
        yield metrics, {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def record(tracking: str, trial: dict[str, float], history: list[dict[str, float]]) -> None:
    """One batch for each trial, which is the cheapest way."""
    client = MlflowClient(tracking)
    run = client.create_run("0").info.run_id
    now = int(time.time() * 1000)
    points = [Metric(name, value, now, step) for step, row in enumerate(history) for name, value in row.items()]
    client.log_batch(run, points, [Param(name, str(value)) for name, value in trial.items()])
    client.set_terminated(run)


def with_optuna(work: dict[str, Any], tuned: bool = False) -> None:
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    torch.set_num_threads(1)
    data = load(work)
    MlflowClient(TRACKING)
    torch.optim.AdamW([torch.zeros(1)])  # its imports are then shared by the forks

    def study() -> optuna.Study:
        storage = JournalStorage(JournalFileBackend("study.log"))
        sampler = optuna.samplers.RandomSampler()
        return optuna.create_study(storage=storage, sampler=sampler, study_name="peer", load_if_exists=True)

    @functools.cache
    def on_device() -> list[torch.Tensor]:  # in each process, since CUDA doesn't survive a fork
        return [tensor.to(work["device"]) for tensor in data]

    def objective(trial: optuna.Trial) -> float:
        settings, history = work["trials"][trial.number], []
        for metrics, state in epochs(work, on_device(), settings, tuned):
            torch.save(state, f"trial-{trial.number}.pt")
            history.append(metrics)
        record(TRACKING, settings, history)
        return -max(metrics["val/accuracy"] for metrics in history)

    study()
    fork = multiprocessing.get_context("fork")
    count = work["processes"] or CORES
    shares = [len(work["trials"][process::count]) for process in range(count)]
    processes = [fork.Process(target=lambda share=share: study().optimize(objective, share)) for share in shares]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def with_tune(work: dict[str, Any]) -> None:
    from ray import tune

    def trainable(config: dict[str, Any], data: list[torch.Tensor], tracking: str) -> None:
        history = []
        for metrics, state in epochs(work, data, config["trial"]):
            history.append(metrics)
            with tempfile.TemporaryDirectory() as folder:
                torch.save(state, f"{folder}/state.pt")
                tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))
        record(tracking, config["trial"], history)

    _start_ray()
    _fit(work, tune.with_parameters(trainable, data=load(work), tracking=TRACKING), reuse_actors=True)


def with_stock_recipe(work: dict[str, Any]) -> None:
    """As Ray's guide to tuning a TorchTrainer has it."""
    import ray.train
    from ray import tune
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    def train_loop(config: dict[str, Any]) -> None:
        history = []
        for metrics, state in epochs(work, ray.get(config["data"]), config["trial"]):
            history.append(metrics)
            with tempfile.TemporaryDirectory() as folder:
                torch.save(state, f"{folder}/state.pt")
                ray.train.report(metrics, checkpoint=ray.train.Checkpoint.from_directory(folder))
        record(config["tracking"], config["trial"], history)

    def launch(config: dict[str, Any]) -> None:
        name = tune.get_context().get_trial_id()
        run_config = ray.train.RunConfig(name, storage, callbacks=[TuneReportCallback()])
        TorchTrainer(train_loop, train_loop_config=config | shared, run_config=run_config).fit()

    _start_ray()
    storage, shared = f"{Path.cwd()}/train", {"data": ray.put(load(work)), "tracking": TRACKING}
    _fit(work, tune.with_resources(launch, {"cpu": 0, "memory": 1e6}), max_concurrent_trials=CORES)


def _start_ray() -> None:
    import ray

    MlflowClient(TRACKING)
    ray.init("local", include_dashboard=False)


def _fit(work: dict[str, Any], trainable: Any, **options: Any) -> None:
    from ray import tune

    tune.Tuner(
        trainable,
        param_space={"trial": tune.grid_search(work["trials"])},
        tune_config=tune.TuneConfig(**options),
        run_config=tune.RunConfig(storage_path=f"{Path.cwd()}/tune", verbose=0),
    ).fit()


def count_processes(work: dict[str, Any]) -> None:
    """Prints the epochs a second that each number of processes gets through, sharing one device."""
    data, fork = load(work), multiprocessing.get_context("fork")
    torch.optim.AdamW([torch.zeros(1)])
    counts = [count for count in (1, 2, 4, 8, 16) if count <= min(CORES, len(work["trials"]))]
    barrier = fork.Barrier(counts[-1] + 1)

    def train(number: int) -> None:
        trial = epochs(work | {"epochs": 99}, [part.to(work["device"]) for part in data], work["trials"][0], tuned=True)
        for count in [counts[-1], *counts]:  # the first round warms up
            if number < count:
                torch.save(next(trial)[1], f"trial-{number}.pt")
            barrier.wait()

    for number in range(counts[-1]):
        fork.Process(target=train, args=[number], daemon=True).start()
    barrier.wait(120)
    rates = {}
    for count in counts:
        began = time.perf_counter()
        barrier.wait(120)
        rates[count] = count / (time.perf_counter() - began)
    print(json.dumps(rates))


PEERS = {
    "count-processes": count_processes,
    "optuna": with_optuna,
    "optuna-tuned": lambda work: with_optuna(work, tuned=True),
    "tune": with_tune,
    "stock": with_stock_recipe,
}

if __name__ == "__main__":
    PEERS[sys.argv[1]](json.loads(Path(sys.argv[2]).read_text()))
