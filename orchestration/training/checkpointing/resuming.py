"""Where a run starts: at its own newest sound checkpoint, at another run's, or at step 0."""

from typing import Any

from orchestration import credentials
from orchestration.config import keys
from orchestration.config.experiment import Experiment
from orchestration.data import files
from orchestration.data.samples import content_digest
from orchestration.errors import SettingError
from orchestration.training.checkpointing import checkpoints
from orchestration.training.curriculum.history import history_of, require_same_past
from orchestration.training.loading.workload import Job, Workload
from orchestration.training.run import Run
from orchestration.trial.messages import COPIED

_KEY = "trainer.resume_from"
_DECIDE_THE_SCORE = ("objective.metric", "objective.mode", "trainer.val_batches")
_DECIDE_THE_ORDER = (
    "seed",
    "trainer.shuffle",
    "trainer.drop_last",
    "tasks.order",
    "tasks.temperature",
    "tasks.turn",
    "tasks.freeze",
    "actors.count",
    "actors.psi",
)


def provenance(run: Run, job: Job) -> dict[str, Any]:
    """What a checkpoint says about the run that it came from."""
    if not run.provenance:
        run.provenance = _described(run, job)
    return run.provenance


def _described(run: Run, job: Job) -> dict[str, Any]:
    sections = {
        "seed",
        "tasks",
        "actors",
        "trainable",
        "model",
        "optimizer",
        "optimizers",
        "lr_scheduler",
        "trainer",
        "objective",
    }
    settings = run.experiment.dump(include=sections, exclude={"trainer": {"resume_from", "pretrained"}})
    return {
        "settings": credentials.scrubbed(settings),
        "data_fingerprint": job.data_fingerprint,
        "stages": history_of(run.stages, job),
        "sources": list(run.workload.sources),
        "exposure": run.workload.seen_rows_file,
    }


def start(run: Run, job: Job, own_checkpoints: tuple[str, ...]) -> None:
    for name in own_checkpoints:
        try:
            with files.storage_errors():
                location = files.join(job.folder, name)
                run.load(run.read_checkpoint(location), location, from_other_run=COPIED in name)
            return
        except checkpoints.DamagedCheckpoint as error:
            fallback = "the checkpoint before it" if name != own_checkpoints[-1] else "its start"
            run.notes.append(f"{error} Trial {run.id} goes back to {fallback}.")
    if run.experiment.trainer.resume_from:
        _continue_other_run(run, job, run.experiment.trainer.resume_from)


def is_scored_alike(state: dict[str, Any], experiment: Experiment, workload: Workload, job: Job) -> bool:
    """Whether a checkpoint's scores can be compared with this run's."""
    ours, theirs = keys.flatten(experiment.dump()), keys.flatten(state["settings"])
    same_data = (state["data_fingerprint"], state["sources"]) == (job.data_fingerprint, list(workload.sources))
    return same_data and all(ours[key] == theirs[key] for key in _DECIDE_THE_SCORE)


def _continue_other_run(run: Run, job: Job, location: str) -> None:
    state = run.read_checkpoint(location)
    ours, theirs = (keys.flatten(record["settings"]) for record in (provenance(run, job), state))
    fix = "To take only the weights, use trainer.pretrained."
    step = state["progress"]["step"]
    require_same_past(
        history_of(run.stages, job, like=state["stages"]), state["stages"], step, bool(run.experiment.curriculum)
    )
    if (
        len({content_digest(credentials.redacted_facts(info)) for info in (state["info"], run.workload.splits.info)})
        > 1
    ):
        raise SettingError(_KEY, f"had its preprocessing fitted on another source. List that one first. {fix}")
    for flat in (ours, theirs):
        flat["actors.psi"] = "on" if "actors.psi.lr" in flat else "off"
    for key in (*_DECIDE_THE_ORDER, *(key for key in ours if key.startswith("optimizer") and key.endswith(".name"))):
        if str(ours[key]).lower() != str(theirs.get(key)).lower():
            raise SettingError(_KEY, f"has {key} {theirs.get(key)}, and this run has {ours[key]}. {fix}")
    if step >= run.timeline.total:
        more = "Raise trainer.epochs or trainer.steps, or add a stage: they count from the first run's start."
        raise SettingError(_KEY, f"has made {step} steps, and this run ends at {run.timeline.total}. {more}")

    try:
        run.load(state, location, from_other_run=True)
    except (RuntimeError, ValueError, KeyError) as error:
        raise SettingError(_KEY, f"doesn't fit this run: {error} {fix}") from None
    if not (same_objective := is_scored_alike(state, run.experiment, run.workload, job)):
        run.progress.best_cost = float("inf")
    if not same_objective or run.is_over:  # its patience had run out, and the user wants more
        run.progress.waited = 0
