"""`orchestrate check --resume`: whether the user's own trainable resumes exactly, and what it leaves unsaved."""

import random
import sys
import tempfile
import types
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orchestration.config.source import module_name
from orchestration.config.values import Span
from orchestration.data.samples import content_digest
from orchestration.errors import ExperimentError
from orchestration.planning.plan import CPU, Plan
from orchestration.ranks import Ranks
from orchestration.training.checkpointing import checkpoints
from orchestration.training.cohort import Cohort
from orchestration.training.loading.cache import WorkloadCache
from orchestration.training.loop import train
from orchestration.training.model.modes import torch_settings
from orchestration.training.run import Run
from orchestration.training.run_types import new_run
from orchestration.trial.messages import RunId

HALF = 4
_DEEPEST, _MOST_ITEMS = 12, 200
_CODE = (types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType, type)


def check_resume(plan: Plan) -> str:
    """Raises ExperimentError with what differs."""
    with torch_settings(plan.experiment), tempfile.TemporaryDirectory() as scratch:
        unbroken = Cohort([run := _new_run(plan)])
        steps = train(unbroken)
        list(islice(steps, HALF))
        unbroken.sync_state()
        for name, content in run.new_side_files():
            Path(scratch, name).write_bytes(content)
        Path(saved := f"{scratch}/midway.pt").write_bytes(checkpoints.encode(run.state_dict()))
        midway, run.report.rows = _python_state(plan, run), []
        expected, at_the_end = _finish(unbroken, steps), _python_state(plan, run)

        resumed = Cohort([run := _new_run(plan)])
        run.load(checkpoints.load_ours(saved), saved)
        lost = _differing(midway, _python_state(plan, run))
        wrong = _differing(expected, _finish(resumed, train(resumed)))
        # What each step overwrites, such as a cached output, is the same again by now.
        lasting = [name for name in _differing(at_the_end, _python_state(plan, run)) if name in lost]

    fix = "Keep such state in a buffer of the model, or in an object that the trainable's state() returns."
    if wrong:
        cause = f"Not saved: {_some(lost)}. {fix}" if lost else "Perhaps it reads the clock, or a file that changes."
        raise ExperimentError(
            f"A run that resumes at step {HALF} differs by step {2 * HALF}, in {_some(wrong)}.\n{cause}"
        )
    if lasting:
        raise ExperimentError(f"Not saved, though that didn't show within {HALF} steps: {_some(lasting)}. {fix}")
    return f"A run that resumes at step {HALF} is bit-identical to an unbroken one at step {2 * HALF}."


def _new_run(plan: Plan) -> Run:
    """As in a new process: the user's modules are imported again, and the data is read again."""
    plan.job.source.activate(afresh=True)
    experiment, workload = WorkloadCache(plan.job, lambda: None).prepare(plan.project.settings_of({}, 0))
    brief = {"epochs": None, "steps": 2 * HALF, "validate_every": Span(HALF - 1, "steps"), "patience": None}
    experiment = experiment.for_dry_run()
    run = new_run(
        RunId(0),
        experiment.model_copy(update={"trainer": experiment.trainer.model_copy(update=brief)}),
        workload,
        Ranks(CPU),
    )
    run.timeline = replace(run.timeline, logged=range(0, 2 * HALF, 2))
    return run


def _finish(cohort: Cohort, steps: Iterator[int]) -> dict[str, str]:
    list(islice(steps, HALF))
    cohort.sync_state()
    run, state = cohort.runs[0], cohort.runs[0].state_dict()
    outcome = {"the weights": state["model"], "the optimizer": state["optimizers"], "state()": state["extra"]}
    return {
        name: content_digest(part)
        for name, part in (outcome | {"the metrics": [_untimed(row.metrics) for row in run.report.rows]}).items()
    }


def _untimed(metrics: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if not name.endswith(("_per_second", "/latency"))}


def _python_state(plan: Plan, run: Run) -> dict[str, str]:
    """A digest of each value that the user's code can reach, by its name there."""
    run.select_source(next(iter(run.workload.sources), ""))  # so that the same modules are in the model each time
    names = map(module_name, plan.job.source.files)
    modules = [sys.modules[name] for name in names if name in sys.modules]
    holders = {"model": run.model, "self": run.trainable, "data.train": run.workload.splits.train}
    for module in modules:
        classes = (
            kind for kind in vars(module).values() if isinstance(kind, type) and kind.__module__ == module.__name__
        )
        holders |= {module.__name__: types.SimpleNamespace(**_public(module))}
        holders |= {kind.__name__: types.SimpleNamespace(**_public(kind)) for kind in classes}
    seen: dict[int, Any] = {}
    return {
        name: content_digest(value) for root, holder in holders.items() for name, value in _leaves(root, holder, seen)
    }


def _public(holder: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(holder).items() if not name.startswith("__")}


def _leaves(name: str, value: Any, seen: dict[int, Any], depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Generator | np.random.RandomState):
        yield name, value.get_state()
    elif isinstance(value, np.random.Generator | random.Random):
        yield name, value.getstate() if isinstance(value, random.Random) else value.bit_generator.state
    elif isinstance(value, torch.Tensor | np.ndarray | np.generic | int | float | str | bytes | None):
        yield name, value
    elif not (isinstance(value, _CODE) or id(value) in seen or depth > _DEEPEST):
        seen[id(value)] = value
        if hasattr(value, "__dict__") and not isinstance(value, dict):
            parts = _public(value)
            if isinstance(value, torch.nn.Module):  # as they are named in code
                parts = {key: part for key, part in parts.items() if "hook" not in key}
                parts |= parts.pop("_modules") | parts.pop("_parameters") | parts.pop("_buffers")
            for key, part in parts.items():
                yield from _leaves(f"{name}.{key}", part, seen, depth + 1)
        elif hasattr(value, "__len__") and hasattr(value, "__iter__"):
            items = islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
            yield name, [len(value), *(leaf for item in items for _, leaf in _leaves(name, item, seen, depth + 1))]


def _differing(first: dict[str, str], second: dict[str, str]) -> list[str]:
    return [name for name in first | second if first.get(name) != second.get(name)]


def _some(names: list[str]) -> str:
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
