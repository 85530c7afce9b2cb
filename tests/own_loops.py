"""Experiments on the code in projects/existing, which the `existing` fixture copies into the current folder."""

from support import starts, trials

# With the best trial last, this pauses each trial after one epoch and lets only the last go on.
PAUSING = {"name": "asha", "promote": True}


def experiment(code, space=None, scheduler="none", metric="loss", **params):
    """`code` is FILE:FUNCTION or a command."""
    is_function = ".py:" in code
    settings = {"name": "own", "trainable" if is_function else "command": code, "params": params}
    searched = {f"params.{name}": values for name, values in (space or {}).items()}
    search = {"search": {"space": searched, "scheduler": scheduler}} if space else {}
    return settings | search | {"objective": {"metric": metric}, "mlflow": {"enabled": False}}


def column(result, name):
    return [trial[name] for trial in trials(result)]


def start_steps(trial, storage="runs"):
    return [event.get("step", 0) for event in starts(storage) if event["trial"] == trial]
