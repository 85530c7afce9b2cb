"""`orchestrate`, killed outright between writing its second checkpoint and recording it."""

import os
import signal
from itertools import count

from orchestration.cli.main import main
from orchestration.records.recorder import Recorder
from orchestration.trial.messages import RunReport

if __name__ == "__main__":
    record_report, checkpoints = Recorder.record_report, count(1)

    def record_or_die(recorder: Recorder, run_report: RunReport) -> None:
        if run_report.checkpoint and next(checkpoints) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        record_report(recorder, run_report)

    Recorder.record_report = record_or_die  # type: ignore[method-assign,assignment]
    main()
