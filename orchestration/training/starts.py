"""Where a run starts: at its own newest sound checkpoint, at another run's, or at step 0."""

import warnings
from typing import Any

from orchestration.config import keys
from orchestration.data import files
from orchestration.data.samples import content_digest
from orchestration.errors import SettingError
from orchestration.messages import COPIED
from orchestration.training import checkpoints
from orchestration.training.history import history_of, require_same_past
from orchestration.training.run import Run
from orchestration.training.workload import Job

_KEY = "trainer.resume_from"
_DECIDE_THE_ORDER = ("seed", "trainer.shuffle", "trainer.drop_last")


def provenance(run: Run, job: Job) -> dict[str, Any]:
    """What a checkpoint says about the run that it came from."""
    if not run.provenance:
        run.provenance = _described(run, job)
    return run.provenance


def _described(run: Run, job: Job) -> dict[str, Any]:
    sections = {"seed", "trainable", "model", "optimizer", "optimizers", "lr_scheduler", "trainer", "objective"}
    settings = run.experiment.dump(include=sections, exclude={"trainer": {"resume_from", "pretrained"}})
    return {
        "settings": files.scrubbed(settings),
        "data_fingerprint": job.data_fingerprint,
        "stages": history_of(run.course, job),
        "sources": list(run.workload.sources),
    }


def start(run: Run, job: Job, own_checkpoints: tuple[str, ...]) -> None:
    for name in own_checkpoints:
        try:
            with files.storage_errors():
                state = checkpoints.load_ours(files.join(job.folder, name))
            (_load_under_own_rates if COPIED in name else Run.load_state_dict)(run, state)
            return
        except checkpoints.DamagedCheckpoint as error:
            fallback = "the checkpoint before it" if name != own_checkpoints[-1] else "its start"
            run.notes.append(f"{error} Trial {run.id} goes back to {fallback}.")
    if location := run.experiment.trainer.resume_from:
        _continue_other_run(run, job, checkpoints.load_ours(location))


def _continue_other_run(run: Run, job: Job, state: dict[str, Any]) -> None:
    ours, theirs = (keys.flatten(record["settings"]) for record in (provenance(run, job), state))
    fix = "To take only the weights, use trainer.pretrained."
    step = state["progress"]["step"]
    require_same_past(history_of(run.course, job), state["stages"], step, bool(run.experiment.curriculum))
    if content_digest(state["info"]) != content_digest(run.workload.splits.info):
        raise SettingError(_KEY, f"had its preprocessing fitted on another source. List that one first. {fix}")
    for key in (*_DECIDE_THE_ORDER, *(key for key in ours if key.startswith("optimizer") and key.endswith(".name"))):
        if str(ours[key]).lower() != str(theirs.get(key)).lower():
            raise SettingError(_KEY, f"has {key} {theirs.get(key)}, and this run has {ours[key]}. {fix}")
    if step >= run.timeline.total:
        more = "Raise trainer.epochs or trainer.steps, or add a stage: they count from the first run's start."
        raise SettingError(_KEY, f"has made {step} steps, and this run ends at {run.timeline.total}. {more}")

    try:
        _load_under_own_rates(run, state)
    except (RuntimeError, ValueError, KeyError) as error:
        raise SettingError(_KEY, f"doesn't fit this run: {error} {fix}") from None
    same_objective = all(ours[key] == theirs[key] for key in ("objective.metric", "objective.mode"))
    same_objective &= state["sources"] == list(run.workload.sources)
    if not same_objective:
        run.progress.best_cost = float("inf")
    if not same_objective or run.is_over:  # its patience had run out, and the user wants more
        run.progress.waited = 0


def _load_under_own_rates(run: Run, state: dict[str, Any]) -> None:
    """Takes the whole state, but this run's rates and schedule, as if they had applied from the start."""
    step = state["progress"]["step"]
    history = dict(state["progress"]["plateau_history"])
    with warnings.catch_warnings(action="ignore"):  # torch expects optimizer steps between these
        for schedule in run.schedules.values():
            for past in range(1, step + 1):
                schedule.advance(
                    past, {schedule.metric: history[past]} if schedule.metric and past in history else None
                )
    fresh = run.state_dict()
    for name, optimizer in fresh["optimizers"].items():
        saved_groups = [group["params"] for group in state["optimizers"][name]["param_groups"]]
        if saved_groups != [group["params"] for group in optimizer["param_groups"]]:
            raise ValueError("the optimizer's parameter groups differ")
        state["optimizers"][name]["param_groups"] = optimizer["param_groups"]
    run.load_state_dict(state | {"schedules": fresh["schedules"]})
