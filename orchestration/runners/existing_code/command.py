"""Runs a command as a trial, and takes its reports from its output, its MLflow calls or `current_trial()`."""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import Any

from orchestration.config import command
from orchestration.config.source import module_name
from orchestration.credentials import redacted, redacted_file, scrubbed
from orchestration.data.opened import Opened
from orchestration.errors import InputError
from orchestration.records.tracking import python_path
from orchestration.runners.existing_code.job import Activity, CodeJob, environment_for, run_folder
from orchestration.runners.existing_code.printed_metrics import metrics_in
from orchestration.runners.existing_code.script_mlflow import ScriptStore
from orchestration.runners.existing_code.script_process import ScriptServer, modules_to_preload, signal_group
from orchestration.runners.files_read import FilesRead
from orchestration.trial.current import SCRIPT_VARIABLE
from orchestration.trial.heartbeat import heartbeat
from orchestration.trial.messages import Assignment
from orchestration.trial.runner import Runner, WorkerContext
from orchestration.trial.session import Session

OUTPUT = "output.log"

_POLL_SECONDS = 0.1
_LOOK_SECONDS = 5.0
_IDLE_SECONDS = 1800.0  # without output or computing, after which a command is hung
_GRACE_SECONDS = 10.0  # from SIGTERM to SIGKILL
_LONGEST_LINE = 2**20
_LINES_IN_AN_ERROR = 20
_OUTPUT_BYTES_FOR_MLFLOW = 2**20


class CommandRunner(Runner):
    def __init__(self, job: CodeJob, words: list[str], context: WorkerContext) -> None:
        self.job, self.words, self.context = job, words, context
        self.files_read = FilesRead(job.source, context.folder)
        self.script = command.python_script(words)
        if self.script and job.source.mentions("hydra.main("):
            self.words = command.with_hydra_folder(words)
        # A progress bar or a log line would repeat what the script reports in a better way.
        self.reports_itself = job.source.mentions("orchestration.integrations") or (
            job.source.mentions("current_trial") and job.source.mentions(".report(")
        )
        self.logs_metrics = not self.reports_itself and job.source.mentions("log_metric", "autolog", "MLFlowLogger")
        self.only_prints = False  # an earlier trial has shown that those calls aren't made after all
        self.may_use_mlflow = not self.script or job.source.mentions("mlflow", "MLFlow", "transformers")
        self.server: ScriptServer | None = None

    def run(self, assignment: Assignment, session: Session) -> None:
        spec = assignment.members[0]
        if not spec.checkpoints:
            session.start()
        # A socket's path has to be short.
        with run_folder(session.folder, spec.run) as folder, tempfile.TemporaryDirectory(dir="/tmp") as scratch:
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(_Process(self, session, folder, Path(scratch))) as process:
                error = process.follow()
        if error:
            raise InputError(error)
        session.finish(has_completed=process.status == 0 and not process.was_stopped)

    def close(self) -> None:
        if self.server:
            self.server.close()

    def environment(self, changes: dict[str, str | None]) -> dict[str, str]:
        changed = os.environ | environment_for(self.context, keeps_ranks=False) | {"PYTHONUNBUFFERED": "1"} | changes
        return {name: value for name, value in changed.items() if value is not None}

    def ready_server(self) -> ScriptServer:
        if not (self.server and self.server.is_alive):
            name = self.script and self.job.source.name_of(self.script, self.job.working_folder)
            modules = modules_to_preload(self.job.source, module_name(name)) if name else []
            self.server = ScriptServer(modules, self.environment({"MLFLOW_DISABLE_TELEMETRY": "true"}))
        return self.server

    def locate(self, words: list[str]) -> dict[str, Any]:
        """What to run, and where. If the code has been edited since the command began, the saved copy runs."""
        source, folder = self.job.source, self.job.working_folder
        words = [sys.executable, *words[1:]] if words[0] in ("python", "python3") else words
        copy, import_folder = source.copy_if_edited(), folder
        if copy:
            words = [f"{copy}/{name}" if (name := source.name_of(word, folder)) else word for word in words]
        folder = folder if os.path.isdir(folder) else copy or os.getcwd()
        if self.script:
            words = [words[0], *(word for word in words[1:2] if word != "-u"), *words[2:]]
            is_module = words[1] == "-m"
            import_folder = (copy or folder) if is_module else os.path.dirname(os.path.realpath(Path(folder, words[1])))
        return {"words": words, "folder": folder, "import_folder": import_folder, "is_script": bool(self.script)}


class _Process:
    """One run of the command."""

    def __init__(self, runner: CommandRunner, session: Session, folder: Path, scratch: Path) -> None:
        self.runner, self.session, self.folder, self.scratch = runner, session, folder, scratch
        self.status: int | None = None
        self.was_stopped = self.is_leaving = self.has_reported = False
        self.partial_line = b""
        self.last_lines: deque[str] = deque(maxlen=_LINES_IN_AN_ERROR)
        self.set_aside: list[dict[str, float]] = []  # printed by a script that is expected to report in another way
        self.opened = Opened()
        self.store = ScriptStore(scratch) if runner.may_use_mlflow else None
        self.log = (folder / OUTPUT).open("a", encoding="utf-8", buffering=1, newline="")
        self.listener = socket.create_server(str(scratch / "socket"), family=socket.AF_UNIX)
        self.server = runner.ready_server()
        self.output, theirs = os.pipe()
        os.set_blocking(self.output, False)
        try:
            self.pid = self.server.start(self._request(), theirs)
        finally:
            os.close(theirs)
        self.reported_at = self.active_at = time.monotonic()

    def follow(self) -> str | None:
        """Until the command has ended. Returns why it has failed, if it has."""
        timeout, activity, looked_at = self.runner.job.timeout, Activity(self.pid), time.monotonic()
        watched: list[Any] = [self.output, self.listener, self.server]
        while self.status is None:
            heartbeat.beat()  # this loop watches for a hang itself, which works with `--local` too
            ready = select.select(watched, [], [], _POLL_SECONDS)[0]
            self._read_output()
            if self.listener in ready:
                self._answer()
            if self.server in ready:
                self.status = self.server.wait()
                self._read_output(is_last=True)
            self._read_store()
            if (now := time.monotonic()) > looked_at + _LOOK_SECONDS:
                self.active_at, looked_at = now if activity.was_busy(now - looked_at) else self.active_at, now
            if self.status is None and self.session.should_stop():
                self.was_stopped = True
                self._terminate()
            elif self.status is None and (
                now > self.reported_at + timeout if timeout else now > self.active_at + _IDLE_SECONDS
            ):
                self._terminate()
                silence = f"reported nothing for {timeout:g}" if timeout else f"was idle for {_IDLE_SECONDS:g}"
                return self._with_output(f"The command {silence} seconds (resources.timeout), and was taken for hung.")
        for metrics in self.set_aside if self.status == 0 and not self.session.validations else ():
            self.runner.only_prints = True
            self._report(metrics)
        if self.status == 0 and not (self.has_reported or self.was_stopped or self.session.validations):
            line = f"{self.session.assignment.objective}=0.31"
            return self._with_output(f"The command reported no metric. Have it print a line such as {line}.")
        if not self.status or self.was_stopped or self.session.should_stop():
            return None
        how = (
            f"was ended by {signal.Signals(-self.status).name}"
            if self.status < 0
            else f"exited with status {self.status}"
        )
        return self._with_output(f"The command {how}", with_cause=True)

    def close(self) -> None:
        if self.status is None:
            signal_group(self.pid, signal.SIGKILL)
            with contextlib.suppress(InputError):
                self.server.wait()
        self.listener.close()
        os.close(self.output)
        self.log.close()
        with (self.folder / OUTPUT).open("rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - _OUTPUT_BYTES_FOR_MLFLOW))
            artifacts = {OUTPUT: log.read()}
        if self.store:
            artifacts |= {name: redacted_file(content) for name, content in self.store.artifacts().items()}
        logged = scrubbed(self.store.params_and_tags()) if self.store else {}
        self.session.attach(artifacts, self._files_read(), {name: part for name, part in logged.items() if part})

    def _request(self) -> dict[str, Any]:
        spec = self.session.assignment.members[0]
        settings = {"seed": 0, "params": {}} | spec.settings
        trial = {"folder": str(self.folder), "number": spec.run.trial}
        request = self.runner.locate(command.filled(self.runner.words, settings | {"trial": trial}))
        self.opened.named |= {os.path.join(request["folder"], word.rpartition("=")[2]) for word in request["words"][1:]}
        told = {"params": settings["params"], "seed": settings["seed"], "socket": self.listener.getsockname(), **trial}
        changes = {SCRIPT_VARIABLE: json.dumps(told), "PYTHONPATH": python_path()}
        environment = self.runner.environment(changes | (self.store.environment if self.store else {}))
        return request | {"environment": environment, "seed": settings["seed"], "files_read": f"{self.scratch}/read"}

    def _report(self, metrics: dict[str, float], checkpoint: str | None = None) -> None:
        self.reported_at, self.has_reported = time.monotonic(), True
        self.session.report(metrics, checkpoint)

    def _read_output(self, is_last: bool = False) -> None:
        with contextlib.suppress(BlockingIOError):
            while chunk := os.read(self.output, 2**16):
                self.active_at = time.monotonic()
                *lines, self.partial_line = (self.partial_line + chunk).split(b"\n")
                if len(self.partial_line) > _LONGEST_LINE:
                    lines, self.partial_line = [*lines, self.partial_line], b""
                for line in lines:
                    self._take_line(line)
                if not is_last:  # or a script that never stops printing would keep this from its other work
                    break
        if is_last and self.partial_line:
            self._take_line(self.partial_line)
            self.partial_line = b""

    def _take_line(self, content: bytes) -> None:
        line = content.decode(errors="replace")
        self.last_lines.append(shown := redacted(line.rstrip("\r").rpartition("\r")[2]))
        self.log.write(f"{shown}\n")
        if self.runner.job.shows_output:
            print(shown)
        if self.was_stopped or not (metrics := metrics_in(line)):
            return
        if self.runner.only_prints or not (self.runner.reports_itself or self.runner.logs_metrics):
            self._report(metrics)
        elif not self.session.validations:
            self.set_aside.append(metrics)

    def _read_store(self) -> None:
        for metrics in self.store.new_metrics() if self.store else ():
            is_reported_otherwise = self.runner.reports_itself and self.session.assignment.objective in metrics
            if not is_reported_otherwise:
                self.runner.only_prints &= self.session.assignment.objective not in metrics
                self._report(metrics)

    def _answer(self) -> None:
        """A call to `current_trial()` in the script."""
        with self.listener.accept()[0] as connection, connection.makefile("rw") as stream:
            request = json.loads(stream.readline() or "{}")
            answer: str | None = None
            if request.get("ask") == "checkpoint":
                self.runner.files_read.known.add(str(path := self.session.checkpoint))
                answer = str(path) if path else None
            elif request:
                self.runner.only_prints = False
                self._report(request["metrics"], request["checkpoint"])
                answer = "stop" if self.session.should_stop() else "go on"
                self.is_leaving = answer == "stop"
            with contextlib.suppress(OSError):
                print(json.dumps(answer), file=stream, flush=True)

    def _terminate(self) -> None:
        """A script that has been told to stop in `report` first gets time to leave by itself."""
        steps = [0] if self.is_leaving else []
        for number in [*steps, signal.SIGTERM, signal.SIGKILL]:
            signal_group(self.pid, number)
            deadline = time.monotonic() + _GRACE_SECONDS
            while self.status is None and (time.monotonic() < deadline or number == signal.SIGKILL):
                self.status = self.server.wait(0.02)
                self._read_output(is_last=self.status is not None)
            if self.status is not None:
                return

    def _with_output(self, problem: str, with_cause: bool = False) -> str:
        """The last line names the cause, as in a traceback."""
        lines = [line for line in self.last_lines if line.strip()]
        cause = f": {lines[-1].strip()[:300]}" if with_cause and lines else "." if with_cause else ""
        return "\n".join([*(f"| {line}" for line in lines), f"{problem}{cause}"])

    def _files_read(self) -> dict[str, str]:
        with contextlib.suppress(OSError, ValueError):
            for name, paths in json.loads((self.scratch / "read").read_text()).items():
                getattr(self.opened, name).update(paths)
        files_read = self.runner.files_read
        self.opened.written |= files_read.opened.written
        files_read.opened = self.opened
        files_read.known |= {str(self.scratch), str(self.folder), str(self.runner.job.source.copy_if_edited())}
        return files_read.take()
