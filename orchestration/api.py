"""Runs an experiment from its file to its result."""

import gc
import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from orchestration.backends.ray.cluster import Cluster, choose_cluster
from orchestration.config import keys
from orchestration.config.document import Given, Overrides
from orchestration.config.experiment import Experiment
from orchestration.config.validation import validate
from orchestration.console import text
from orchestration.console.profile import Profile
from orchestration.console.progress import Progress, choose_progress
from orchestration.data import files
from orchestration.errors import InputError
from orchestration.planning.outline import read_outline
from orchestration.records import lock
from orchestration.records.folder import Folder, in_ray_job, make_storage
from orchestration.records.identity import INPUTS
from orchestration.records.provenance import describe_experiment
from orchestration.records.recorder import Recorder
from orchestration.records.summary import Result
from orchestration.search.plan import SearchPlan
from orchestration.search.signals import StopSignal

if TYPE_CHECKING:
    from orchestration.planning.base_plan import BasePlan
    from orchestration.trial.runner import RunnerPlan

DEBUG_STEPS = 5
DEBUG_TRIALS = 2


@dataclass(frozen=True)
class Options:
    """The command's flags, which `run` and `sweep` take as keywords."""

    local: bool = False
    debug: bool = False
    address: str | None = None
    resume: str | os.PathLike[str] | None = None
    fresh: bool = False
    retry_failed: bool = False
    profile: bool = False


def run(experiment: Given, overrides: Overrides = (), **options: Any) -> Result:
    """Trains one configuration, or carries on where it stopped. `search` is ignored.

    `experiment` is a file, a shipped example's name, or a dict with the file's keys.
    `overrides` is a dict of dotted keys, or a list of "KEY=VALUE". The keywords are those of `Options`.
    Bad input raises InputError; a failure in training gives a Result whose state is "failed".
    """
    return _unless_stopped(*conduct(experiment, overrides, False, Options(**options)))


def sweep(experiment: Given, overrides: Overrides = (), **options: Any) -> Result:
    """Runs the search, or carries on where it stopped. The arguments are those of `run`."""
    return _unless_stopped(*conduct(experiment, overrides, True, Options(**options)))


def _unless_stopped(result: Result, stop: StopSignal) -> Result:
    if stop.number and not stop.was_requested:
        signal.raise_signal(stop.number)  # the work is saved; now the caller's own handler gets its turn
    return result


def conduct(experiment: Given, overrides: Overrides, searching: bool, options: Options) -> tuple[Result, StopSignal]:
    """Returns the result, and the signal that stopped the experiment if one did."""
    for first, second in [("resume", "fresh"), ("resume", "debug"), ("address", "local"), ("address", "debug")]:
        if getattr(options, first) and getattr(options, second):
            raise InputError(f"--{first} and --{second} can't be used together.")
    profile = Profile()
    document, outline = read_outline(experiment, overrides, searching)
    if options.debug:
        fewer: dict[str, Any] = {"trainer.val_batches": 2} | (
            {"search.trials": DEBUG_TRIALS, "search.fuse": False} if searching else {}
        )
        fewer |= {"search.algorithm": outline.search.dump()["algorithm"], "search.confirm": 0} if outline.search else {}
        fewer |= {"replicates.fuse": False}
        document = replace(document, values=keys.with_values(document.values, fewer))
        outline = validate(Experiment, document.values)
    progress = choose_progress(plain=options.debug)
    with ExitStack() as stack:
        loading = stack.enter_context(ExitStack())
        loading.enter_context(_few_collections())
        cluster = (
            None if options.local or options.debug else stack.enter_context(choose_cluster(options.address, outline))
        )
        from orchestration.planning.folder_choice import plan_for  # imports torch, so only after the quick checks

        plan = plan_for(document, outline, os.fspath(options.resume or ""), options.fresh or options.debug)
        search = search_plan(plan)
        if options.profile and plan.project.has_own_loop:
            raise InputError("--profile times the parts of our loop, and so needs a Trainable.")
        if options.debug:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="orchestration-debug-"))
            plan = replace(plan, storage=scratch)
            length = "" if plan.project.has_own_loop else f"{DEBUG_STEPS} steps, "
            progress.say(f"Debugging: {length}no MLflow, and a folder that is deleted afterwards.")
        with files.storage_errors():
            folder = _folder_for(plan, options, progress)
        facts = plan.facts | {"file": str(document.file)}
        if folder.exists():
            del facts["data_rules"]
        if options.resume or not folder.exists() or INPUTS not in folder.manifest:
            facts |= {INPUTS: plan.inputs.record()}
        stop = stack.enter_context(StopSignal())
        try:
            make_storage(plan.storage)
            require_lock = stack.enter_context(lock.hold(folder))
            project = document.origin("trainable" if plan.project.source.files else "").folder
            describe_experiment(
                folder, plan.experiment, plan.identity, plan.project.source, project, facts, document.references
            )
            plan.describe_data(folder)
        except OSError as error:
            raise InputError(
                files.without_credentials(f"Can't write to {folder}: {error}. Set another storage.")
            ) from None
        recorder = Recorder(folder, plan.experiment.checkpoint.keep, require_lock)
        if cluster is None:
            loading.close()  # training code may need its cycles of large tensors collected
        _train(plan, search, recorder, progress, stop, cluster, profile, options)
        with files.storage_errors():
            result = recorder.publish_summary()
        if options.profile:
            progress.show(profile.table())
            progress.say(
                f"Traces of torch's profiler, for Perfetto or chrome://tracing, are in {folder.shown('profile')}."
            )
        if searching and result.best:
            progress.show(text.leaderboard(recorder.ledger, 5))
        progress.say(text.conclusion(result, recorder.ledger, plan.project.space))
        return result, stop


@contextmanager
def _few_collections() -> Iterator[None]:
    """Looking for garbage among the objects of torch's and Ray's modules takes a third of their import time."""
    usual = gc.get_threshold()
    gc.set_threshold(500_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _folder_for(plan: BasePlan, options: Options, progress: Progress) -> Folder:
    from orchestration.planning.folder_choice import folder_for

    folder, lines = folder_for(plan, os.fspath(options.resume or ""), options.fresh)
    for line in lines:
        progress.say(line)
    if in_ray_job():
        progress.say(f"A Ray job's own folder is temporary, so results go to {plan.storage}.")
    for note in plan.notes:
        progress.say(note)
    progress.say(f"{'Carrying on in' if folder.exists() else 'Starting'} {folder}")
    return folder


def search_plan(plan: BasePlan) -> SearchPlan:
    """Refuses a searcher, scheduler or callback that can't be made."""
    from orchestration.planning.callbacks import make_callbacks
    from orchestration.search.settings_check import check_searcher_and_scheduler

    project = plan.project
    with project.document.blame():
        callbacks = make_callbacks(project.document, plan.experiment, project.source)
        runner = _runner_plan(plan)
        blame, own = project.document.blame, project.own_values(plan.experiment)
        search = SearchPlan(plan.experiment, runner, project.importable, callbacks, project.pip, blame, own)
        check_searcher_and_scheduler(search)
    return search


def _runner_plan(plan: BasePlan, **for_our_loop: Any) -> RunnerPlan:
    from orchestration.planning.code_plan import CodePlan
    from orchestration.planning.plan import Plan

    if isinstance(plan, CodePlan):
        from orchestration.runners.existing_code.plan import ExistingCodePlan

        return ExistingCodePlan(plan)
    from orchestration.runners.trainable.plan import TrainablePlan

    assert isinstance(plan, Plan)
    return TrainablePlan(plan, replace(plan.job, **for_our_loop))


def _train(
    plan: BasePlan,
    search: SearchPlan,
    recorder: Recorder,
    progress: Progress,
    stop: StopSignal,
    cluster: Cluster | None,
    profile: Profile,
    options: Options,
) -> None:
    from orchestration.execution import execute
    from orchestration.planning.earlier_sweep import take_over
    from orchestration.search.coordinator import Coordinator

    folder, step_limit = recorder.folder, DEBUG_STEPS if options.debug else None
    job = {
        "folder": folder.location,
        "data_rules": folder.data_rules,
        "profile": options.profile,
        "step_limit": step_limit,
    }
    search = replace(search, runner=_runner_plan(plan, **job))
    with files.storage_errors():
        if recorder.repair:
            progress.warn(recorder.repair)
        if plan.earlier_sweep and recorder.ledger.priors is None:
            progress.say(take_over(plan.earlier_sweep, plan, recorder))
        retry_failed = options.retry_failed or bool(options.resume)
        coordinator = Coordinator(search, recorder, progress, stop, profile, retry_failed, is_local=cluster is None)
    execute(coordinator, cluster, plan.mlflow_uri if plan.experiment.mlflow.enabled and not options.debug else None)
