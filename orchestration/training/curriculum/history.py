"""The stages that a checkpoint has been through, and whether another run may go on from them."""

from collections.abc import Callable, Iterable
from typing import Any

from orchestration import credentials
from orchestration.config import keys
from orchestration.config.validation import locations
from orchestration.data.fingerprints import digest
from orchestration.errors import SettingError
from orchestration.training.curriculum.stages import StagePlan
from orchestration.training.loading.workload import Job, Workload

History = list[dict[str, Any]]
_FIX = (
    "To train on other data from here, add a stage to the curriculum. To take only the weights, use trainer.pretrained."
)


def history_of(stages: StagePlan, job: Job, like: Iterable[dict[str, Any]] = ()) -> History:
    """Every stage as planned. A checkpoint's step says how far they have got.

    Data that `like` knows by a fingerprint of release 0.1.0 gets that one.
    """
    theirs = {part["fingerprint"] for stage in like for part in stage["data"]}

    def fingerprint(name: str, source: Workload) -> str:
        older = theirs and _fingerprint(name, source, job, credentials.scrubbed_as_in_format_1)
        return older if older and older in theirs else _fingerprint(name, source, job, credentials.scrubbed)

    return [
        {
            "start": stage.start,
            "end": stage.end,
            "was_cut": stage.settings.cut_at is not None,
            "data": [
                {
                    "source": name,
                    "share": stage.settings.data[name] / sum(stage.settings.data.values()),
                    "fingerprint": fingerprint(name, source),
                }
                for name, source in stage.sources.items()
            ],
            "batch_size": stage.order.batch_size,
            "sequence_length": stage.tokens_per_sample,
            "lr": stage.settings.lr,
        }
        for stage in stages.planned
    ]


def cuts_for(ours: History, theirs: History, step: int) -> dict[int, int]:
    """The first of our stages that ends before the checkpoint's own did, with the step at which it really ends."""
    for index, (stage, other) in enumerate(zip(ours[:-1], theirs, strict=False)):
        reached = min(step, other["end"])
        may_be_cut = other["start"] < step <= other["end"] or (other["was_cut"] and other["end"] <= step)
        if may_be_cut and stage["end"] < reached:
            return {index: reached}
    return {}


def require_same_past(ours: History, theirs: History, step: int, has_stages: bool) -> None:
    for index, other in enumerate(stage for stage in theirs if stage["start"] < step):
        key = f"curriculum.{index}" if has_stages else "trainer.resume_from"
        if index >= len(ours):
            raise SettingError(
                "trainer.resume_from", f"has got to stage {index}. List the stages that it has been through."
            )
        stage, is_past = ours[index], other["end"] < step
        differences = []
        if _data(stage) != _data(other):
            differences.append(f"other data, or other splits of it ({_described(other)}; now {_described(stage)})")
        for name in ("batch_size", "sequence_length", *(["lr", "end"] if is_past else [])):
            if stage[name] != other[name]:
                shown = "its end at step" if name == "end" else ("trainer." if not has_stages else "") + name
                differences.append(f"{shown} {other[name]} (now {stage[name]})")
        if differences:
            raise SettingError(key, f"was trained with {' and '.join(differences)}. {_FIX}")


def _data(stage: dict[str, Any]) -> list[tuple[str, float]]:
    return [(part["fingerprint"], round(part["share"], 12)) for part in stage["data"]]


def _described(stage: dict[str, Any]) -> str:
    return " + ".join(f"{part['share']:.3g} {part['source']} {part['fingerprint'][:8]}" for part in stage["data"])


def _fingerprint(name: str, source: Workload, job: Job, scrubbed: Callable[[Any], Any]) -> str:
    """Where a trainable has said which files it reads, others in the same folder don't count."""
    contents = source.splits.contents
    places = {key: contents or job.files.get(location) for key, location in locations(source.settings)}
    settings = keys.with_values(source.settings.dump(exclude_defaults=True), places)
    sizes = {split: len(rows) for split, rows in source.splits.present().items()}
    return digest([scrubbed(settings), contents, sizes, job.samples.get(name)])[:16]
