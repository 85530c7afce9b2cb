"""The same sweeps with other tools: `python peers.py PEER RATES`."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

CORES = len(os.sched_getaffinity(0))


def with_optuna(rates):
    """A forked process for each core, and one batch to MLflow for each trial, which is the cheapest way."""
    import optuna
    import torch
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param
    from optuna.storages.journal import JournalFileBackend, JournalStorage
    from train import train

    client = MlflowClient("sqlite:///mlflow.db")
    torch.optim.AdamW([torch.zeros(1)])  # its imports are then shared by the forks

    def study():
        storage, sampler = JournalStorage(JournalFileBackend("study.log")), optuna.samplers.RandomSampler()
        return optuna.create_study(storage=storage, sampler=sampler, study_name="peer", load_if_exists=True)

    def objective(trial):
        losses = [metrics["val_loss"] for metrics in train(rates[trial.number])]
        run, now = client.create_run("0").info.run_id, int(time.time() * 1000)
        points = [Metric("val_loss", loss, now, step) for step, loss in enumerate(losses)]
        client.log_batch(run, points, [Param("lr", str(rates[trial.number]))])
        client.set_terminated(run)
        return min(losses)

    study()
    fork, shares = multiprocessing.get_context("fork"), [len(rates[core::CORES]) for core in range(CORES)]
    processes = [fork.Process(target=lambda share=share: study().optimize(objective, share)) for share in shares]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert len(study().get_trials(states=[optuna.trial.TrialState.COMPLETE])) == len(rates)


def with_launcher(rates):
    """Starts the script for each trial, as Hydra's launcher and W&B's agent do. It records nothing."""
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(lambda rate: subprocess.run([sys.executable, "train.py", f"--lr={rate}"], check=True), rates))


def with_stock_recipe(rates):
    """As Ray's guide to tuning a TorchTrainer has it. It logs nothing to MLflow."""
    import ray.train
    from for_train import train_loop
    from ray import tune
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    here = os.getcwd()

    def launch(config):
        settings = ray.train.RunConfig(tune.get_context().get_trial_id(), here, callbacks=[TuneReportCallback()])
        TorchTrainer(train_loop, train_loop_config=config, run_config=settings).fit()

    ray.init("local", include_dashboard=False)
    results = tune.Tuner(
        tune.with_resources(launch, {"cpu": 0, "memory": 1e6}),
        param_space={"lr": tune.grid_search(rates)},
        tune_config=tune.TuneConfig(max_concurrent_trials=CORES),
        run_config=tune.RunConfig(storage_path=f"{here}/tune", verbose=0),
    ).fit()
    assert not results.errors


if __name__ == "__main__":
    {"optuna": with_optuna, "launcher": with_launcher, "stock": with_stock_recipe}[sys.argv[1]](json.loads(sys.argv[2]))
