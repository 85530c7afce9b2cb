"""Replays real learning curves through `search.budget` and through other tools, and prints the mean regrets.

python benchmarks/curves.py FOLDER [--sides ...]

FOLDER has a Parquet file for each task, with its settings in [0, 1] and a `curve` of scores, lower being better.
The side `bohb` needs `pip install syne-tune`. Results are kept in --out, so a later command adds to them.
"""

import argparse
import itertools
import json
import math
import warnings
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
from curve_peers import PEERS, replay_peer
from curve_tasks import halves, load
from threadpoolctl import threadpool_limits

MADE_UP = ("late", "noisy")  # tasks that are compared only with random search, and left out of the means
OURS = {"ours": {}, "ours-known-length": {"knows_length": True}, "ours-no-checkpoints": {"saves": False}}


def regret_after(task, history, budget):
    """That of the validation which looked best, among those that the budget covers."""
    covered = [scores for scores in history[: round(budget * task.length)] if math.isfinite(scores[0])]
    return float(task.regret(min(covered)[1])) if covered else math.nan


def replay(folder, side, name, seed, workers, budgets):
    task, own_seed = load(folder, name), zlib.crc32(f"{name} {seed}".encode()) >> 1
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        if side in PEERS:
            histories = dict.fromkeys(budgets, replay_peer(side, task, own_seed, workers, max(budgets)))
        else:
            from simulated_sweep import replay_ours

            histories = {budget: replay_ours(task, own_seed, workers, budget, **OURS[side]) for budget in budgets}
    case = {"side": side, "task": name, "seed": seed, "workers": workers}
    return [case | {"budget": budget, "regret": regret_after(task, histories[budget], budget)} for budget in budgets]


def show(results):
    """A mean over tasks has the standard error that comes from the seeds."""
    tasks = results.groupby(["workers", "budget", "side", "task"]).regret.agg(["mean", "sem"]).reset_index()
    real = tasks[~tasks.task.str.startswith(MADE_UP)].groupby(["workers", "budget", "side"])
    means = real.agg(mean=("mean", "mean"), sem=("sem", lambda each: math.hypot(*each) / len(each))).reset_index()
    for table, rows, columns in [
        (means, "side", ["workers", "budget"]),
        (tasks, ["workers", "budget", "task"], "side"),
    ]:
        table["regret"] = table["mean"].map("{:.3f}".format) + table["sem"].map(" ± {:.3f}".format)
        print(table.pivot(index=rows, columns=columns, values="regret").fillna("").to_string(), end="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--sides", nargs="*", default=["ours", *PEERS], choices=[*OURS, *PEERS])
    parser.add_argument("--budgets", nargs="+", type=int, default=[8, 16, 48])
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--tuning", action="store_true", help="the half of the tasks that is for tuning")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--out", type=Path, default=Path("curves.jsonl"))
    options = parser.parse_args()
    names = halves(options.folder)[not options.tuning]
    with options.out.open("a+") as out, ProcessPoolExecutor(options.processes) as pool:
        out.seek(0)
        rows = list(map(json.loads, out))
        done = {(row["side"], row["task"], row["seed"], row["workers"], row["budget"]) for row in rows}
        cases = itertools.product(options.sides, names, range(options.seeds), options.workers)
        cases = [case for case in cases if case[0] in (*OURS, "random") or not case[1].startswith(MADE_UP)]
        wanted = {case: [budget for budget in options.budgets if (*case, budget) not in done] for case in cases}
        for future in [pool.submit(replay, options.folder, *case, left) for case, left in wanted.items() if left]:
            rows += (new := future.result())
            print(*map(json.dumps, new), sep="\n", file=out, flush=True)
    show(pd.DataFrame(rows).query("task in @names"))


if __name__ == "__main__":
    main()
