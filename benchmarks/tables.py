"""`tabular` beside scikit-learn's gradient boosting, each with its defaults, on public tables.

    python benchmarks/tables.py [--budget 16] [--refit] [--group choosing] [NAME ...]

Both get the same training rows, of which `tabular` holds a fifth out for validation. They are scored on the same test
rows: by accuracy, or by R² for a regression.
"""

import argparse
import contextlib
import io
import tempfile
import time

import numpy as np
from public_tables import FOR_CHOOSING, FOR_MEASURING
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import train_test_split

import orchestration

SPLITS_BY_ROWS = {500: 3, 1500: 2}  # a small table's test score is noisy


def boosting(train, test, task):
    both = [part.drop(columns="target") for part in (train, test)]
    for name in both[0].select_dtypes(exclude="number"):
        known = both[0][name].value_counts().index[:255]  # its limit
        for part in both:
            part[name] = part[name].where(part[name].isin(known)).astype("category").cat.set_categories(known)
    kind = HistGradientBoostingClassifier if task == "classification" else HistGradientBoostingRegressor
    return kind(random_state=0).fit(both[0], train.target).score(both[1], test.target)


def ours(train, test, task, options):
    metric = "accuracy" if task == "classification" else "r2"
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        for name, part in (("train", train), ("test", test)):
            part.to_parquet(f"{folder}/{name}.parquet", index=False)
        data = {"path": f"{folder}/train.parquet", "test": f"{folder}/test.parquet", "target": "target", "task": task}
        settings = {"trainable": "tabular", "data": data, "storage": f"{folder}/runs", "mlflow": {"enabled": False}}
        settings |= {"refit": options.refit} | ({"search": {"budget": options.budget}} if options.budget else {})
        result = (orchestration.sweep if options.budget else orchestration.run)(settings, options.set, local=True)
    return [model.metrics[f"test/{metric}"] for model in (result.best, result.refit) if model]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--group", choices=["measuring", "choosing"], default="measuring")
    parser.add_argument("--budget", type=float, help="search tabular's own space")
    parser.add_argument("--refit", action="store_true")
    parser.add_argument("--splits", type=int, help="by default, 3, 2 or 1, by the table's size")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    tables = FOR_MEASURING if options.group == "measuring" else FOR_CHOOSING
    leads = {}
    print(
        "| table | task | rows | boosting | tabular |" + (" with refit |" if options.refit else "") + " CPU seconds |"
    )
    for table in (table for table in tables if table.name in (options.names or [table.name])):
        frame, scores, seconds = table.load(), [], 0.0
        splits = options.splits or next((count for most, count in SPLITS_BY_ROWS.items() if len(frame) < most), 1)
        for seed in range(splits):
            classes = frame.target if table.task == "classification" else None
            train, test = train_test_split(frame, test_size=0.25, random_state=seed, stratify=classes)
            peer, began = boosting(train, test, table.task), time.process_time()
            scores.append([peer, *ours(train, test, table.task, options)])
            seconds += (time.process_time() - began) / splits
        means = np.mean(scores, axis=0)
        leads.setdefault(table.task, []).append(means[1:] - means[0])
        shown = " | ".join(f"{mean:.3f}" for mean in means)
        print(f"| {table.name} | {table.task} | {len(frame):,} | {shown} | {seconds:.0f} |", flush=True)
    for task, each in leads.items():
        for name, lead in zip(("tabular", "with refit"), np.transpose(each), strict=False):
            counts = f"ahead on {(lead > 1e-9).sum()}, behind on {(lead < -1e-9).sum()}, of {len(lead)}"
            print(f"{task}, {name}: {100 * lead.mean():+.1f} points on average; {counts}")


if __name__ == "__main__":
    main()
