"""`search.budget: 16` beside 48 whole runs' worth of Optuna's TPE with its median pruner, on real training.

python benchmarks/real_search.py --text grimm.txt [--fashion FOLDER] [--seeds 0 1 2]

The times are those of whole processes, with one trial on each core.
"""

import argparse
import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq

OUR_BUDGET, OPTUNAS_BUDGET = 16, 48


def with_optuna(task, path, seed):
    """Prints the time and the loss of each validation. It saves each epoch's state, and logs nothing to MLflow."""
    import optuna
    import torch
    from optuna.storages.journal import JournalFileBackend, JournalStorage
    from real_trainings import EPOCHS, SPACE, load, train

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    torch.set_num_threads(1)
    load(task, path)
    torch.optim.AdamW([torch.zeros(1)])  # its imports are then shared by the forks
    fork = multiprocessing.get_context("fork")
    epochs = fork.Value("i")

    def objective(trial):
        params = {
            name: trial.suggest_float(name, *bounds, log=kind == "loguniform")
            for name, values in SPACE.items()
            for kind, bounds in values.items()
        }
        best = math.inf
        for epoch, (loss, state) in enumerate(train(params | {"task": task, "path": path}, int(seed))):
            torch.save(state, f"trial-{trial.number}.pt")
            os.write(1, f"{json.dumps([time.time(), loss])}\n".encode())
            best = min(best, loss)
            trial.report(loss, epoch)
            with epochs.get_lock():
                epochs.value += 1
            if is_spent := epochs.value >= OPTUNAS_BUDGET * EPOCHS:
                trial.study.stop()
            if is_spent or trial.should_prune():
                raise optuna.TrialPruned
        return best

    def study(process):
        sampler = optuna.samplers.TPESampler(seed=100 * int(seed) + process, constant_liar=True)
        storage = JournalStorage(JournalFileBackend("study.log"))
        return optuna.create_study(storage=storage, sampler=sampler, study_name="peer", load_if_exists=True)

    study(0)
    cores = range(len(os.sched_getaffinity(0)))
    processes = [fork.Process(target=lambda core=core: study(core).optimize(objective)) for core in cores]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def timed(side, task, path, seed):
    """The seconds of the whole process, and each validation's seconds and loss."""
    from real_trainings import SPACE

    settings = {
        "trainable": f"{Path(__file__).absolute().with_name('real_trainings.py')}:as_a_trial",
        "seed": seed,
        "params": {"task": task, "path": path},
        "objective": {"metric": "val_loss"},
        "search": {"budget": OUR_BUDGET, "space": {f"params.{name}": values for name, values in SPACE.items()}},
    }
    ours, theirs = (
        ["-m", "orchestration", "sweep", "own.yaml"],
        [os.path.abspath(__file__), "optuna", task, path, str(seed)],
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "own.yaml").write_text(json.dumps(settings))
        began = time.time()
        printed = subprocess.check_output([sys.executable, *(ours if side == "ours" else theirs)], cwd=folder)
        seconds = time.time() - began
        if side == "ours":
            table = pq.read_table(next(Path(folder).glob("runs/*/*/metrics.parquet")))
            points = zip(table["time"].to_pylist(), table["value"].to_pylist(), strict=True)
        else:
            points = map(json.loads, printed.splitlines())
        return seconds, sorted((moment - began, loss) for moment, loss in points if loss and math.isfinite(loss))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=os.path.abspath, required=True)
    parser.add_argument("--fashion", type=os.path.abspath, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    for seed in options.seeds:
        for task, path in {"cnn": options.fashion, "language model": options.text}.items():
            (our_time, ours), (their_time, theirs) = (timed(side, task, path, seed) for side in ("ours", "optuna"))
            our_best, their_best = (min(loss for _, loss in points) for points in (ours, theirs))
            reached = next((f"after {seconds:.0f} s" for seconds, loss in ours if loss <= their_best), "never")
            by_then = min(loss for seconds, loss in theirs if seconds <= our_time)
            print(
                f"{task}, seed {seed}: ours {our_best:.4f} in {our_time:.0f} s; Optuna {their_best:.4f} in "
                f"{their_time:.0f} s, and {by_then:.4f} in our time; we reach its final score {reached}",
                flush=True,
            )


if __name__ == "__main__":
    with_optuna(*sys.argv[2:]) if sys.argv[1:2] == ["optuna"] else main()
