"""Trains what an experiment folder still lacks, with any runner and on either backend."""

import signal
from contextlib import ExitStack

from orchestration.backends.ray.cluster import Cluster
from orchestration.data import files
from orchestration.errors import ExperimentError
from orchestration.records.tracking import mirroring
from orchestration.search.coordinator import Coordinator


def execute(coordinator: Coordinator, cluster: Cluster | None, mlflow_uri: str | None) -> None:
    """With no cluster, in this process. A failure of the experiment is journalled, and not raised."""
    recorder, progress, stop = coordinator.recorder, coordinator.progress, coordinator.signal
    with ExitStack() as stack:
        finish_mirror = mlflow_uri and stack.enter_context(mirroring(recorder.folder, mlflow_uri, progress.warn))
        is_sweep = bool(coordinator.plan.experiment.search)
        stack.enter_context(progress.watching(recorder.ledger, is_sweep, coordinator.time_budget))
        crash = None
        try:
            if coordinator.is_done:
                progress.say("There is nothing left to train. --fresh starts again.")
            elif cluster is None:
                from orchestration.backends.local import drive_locally

                drive_locally(coordinator, stack)
            else:
                from orchestration.backends.ray.driver import drive_on_ray

                drive_on_ray(coordinator, cluster, stack)
        except ExperimentError as error:
            crash = str(error)
        except KeyboardInterrupt:
            stop.number = stop.number or signal.SIGINT
        except BaseException as error:
            crash = str(error) or type(error).__name__
            raise
        finally:
            with files.storage_errors():
                coordinator.close(crash)
                if finish_mirror:
                    finish_mirror()
                recorder.publish()
