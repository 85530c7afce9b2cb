"""`orchestrate`, killed outright between writing its second checkpoint and recording it."""

import os
import signal
from itertools import count

from orchestration.cli.main import main
from orchestration.messages import News
from orchestration.records.recorder import Recorder

if __name__ == "__main__":
    record_news, checkpoints = Recorder.record_news, count(1)

    def record_or_die(recorder: Recorder, news: News) -> None:
        if news.checkpoint and next(checkpoints) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        record_news(recorder, news)

    Recorder.record_news = record_or_die  # type: ignore[method-assign,assignment]
    main()
