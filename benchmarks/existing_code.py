"""Whole sweeps of code that has its own loop, beside the usual ways to run them.

python benchmarks/existing_code.py [function] [script] [train] [empty]
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from measuring import measure

CODE = Path(__file__).with_name("own_loop")


def rates(count):
    return [1e-4 * 100 ** (index / count) for index in range(count)]


def in_a_copy(*arguments, settings=None):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(CODE, folder, dirs_exist_ok=True)
        Path(folder, "own.yaml").write_text(json.dumps(settings))
        return measure(*arguments, cwd=folder)


def ours(code, count, *flags):
    search = {"space": {"params.lr": rates(count)}, "scheduler": "none"}
    settings = code | {"objective": {"metric": "val_loss"}, "search": search}
    measured = in_a_copy("-m", "orchestration", "sweep", "own.yaml", "--json", *flags, settings=settings)
    assert json.loads(measured.printed)["trials"]["finished"] == count
    return measured


def beside(name, code, count, peer):
    our_time, their_time = ours(code, count), in_a_copy("peers.py", peer, json.dumps(rates(count)))
    print(f"{name}: ours {our_time}; {peer} {their_time}; {their_time.seconds / our_time.seconds:.2f}x", flush=True)


def empty():
    for count in (500, 2000):
        measured = ours({"trainable": "empty.py:train"}, count)
        print(f"empty, {count} trials: {measured}; {1000 * measured.seconds / count:.1f} ms a trial", flush=True)


PARTS = {
    "function": lambda: beside("function", {"trainable": "train.py:train"}, 64, "optuna"),
    "script": lambda: beside("script", {"command": "python train.py --lr ${params.lr}"}, 64, "launcher"),
    "train": lambda: beside("train", {"trainable": "for_train.py:train_loop"}, 16, "stock"),
    "empty": empty,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
