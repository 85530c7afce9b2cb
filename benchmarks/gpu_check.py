"""Checks that training on this machine's GPU is right, and times it. It downloads nothing.

python benchmarks/gpu_check.py [PART ...] [--cpu] [--out FILE]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import torch
from gpu_speed import BENCHMARKS, Row

from orchestration import devices

REPOSITORY = Path(__file__).resolve().parents[1]
CHECKS = {  # the longest first
    "ray": "test_on_ray.py",
    "workloads": "test_workloads.py",
    "graphs": "test_graph_replay.py",
    "fusion": "test_fusing.py",
    "resume": "test_resuming.py",
    "precision": "test_precision.py",
    "memory": "test_memory.py",
}
GPU_BYTES_FOR_A_CHECK = 5 * 2**30
SECONDS_FOR_A_TEST = 300  # one that takes longer has hung


def check(part: str, device: str) -> Iterator[Row]:
    """Runs one file of tests/gpu, in a process of its own."""
    environment = os.environ | {"ORCHESTRATION_TEST_DEVICE": "stand-in" if device == "cpu" else "gpu"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        options = ["-q", "--tb=short", f"--junit-xml={folder}/report.xml", f"--basetemp={folder}/tests"]
        options += ["-o", f"faulthandler_timeout={SECONDS_FOR_A_TEST}", "-o", "faulthandler_exit_on_timeout=true"]
        command = [sys.executable, "-m", "pytest", f"tests/gpu/{CHECKS[part]}", *options]
        done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
        if done.returncode not in (0, 1) or not Path(folder, "report.xml").exists():
            raise RuntimeError(f"{done.stdout}{done.stderr}\npytest ended with status {done.returncode}")
        cases = list(ElementTree.parse(f"{folder}/report.xml").iter("testcase"))
    failed = [case.attrib["name"] for case in cases if case.findall("failure") + case.findall("error")]
    skipped = [skip.attrib["message"] for case in cases for skip in case.iter("skipped")]
    details = f"{len(cases) - len(failed) - len(skipped)} passed"
    details += f", {len(skipped)} skipped ({'; '.join(dict.fromkeys(skipped))})" if skipped else ""
    if failed:
        print(done.stdout, file=sys.stderr)
        details += f", {len(failed)} failed: {', '.join(failed)}"
    yield Row("FAILED" if failed else "passed", details)


def run_part(part: str, device: str) -> list[str]:
    """Its lines of the table. A failure is one of them, and stops no other part."""
    began, rows = time.monotonic(), []
    try:
        for row in check(part, device) if part in CHECKS else BENCHMARKS[part](device):
            rows.append(row)
    except Exception as error:
        traceback.print_exc()
        rows.append(Row("FAILED", f"{type(error).__name__}: {str(error).strip().rpartition('\n')[2]}"))
    seconds = f"{time.monotonic() - began:.0f}"
    print(f"{part}: {', '.join(row.outcome for row in rows)}, in {seconds} s", file=sys.stderr, flush=True)
    cells = (
        [part, row.outcome, row.details.replace("|", "/"), "" if index else seconds] for index, row in enumerate(rows)
    )
    return [f"| {' | '.join(line)} |" for line in cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*CHECKS, *BENCHMARKS], help="by default, all")
    parser.add_argument("--cpu", action="store_true", help="without a GPU: a stand-in for it, and tiny benchmarks")
    parser.add_argument("--out", type=Path, default="gpu-check.md")
    arguments = parser.parse_args()
    if not arguments.cpu and (why := devices.why_no_gpu()):
        sys.exit(f"There is no GPU to check: {why}.\nTo try the check itself without one: make gpu-check ARGS=--cpu")

    parts, device = arguments.parts or [*CHECKS, *BENCHMARKS], "cpu" if arguments.cpu else "cuda"
    cores, began = len(os.sched_getaffinity(0)), time.monotonic()
    at_once = 1 if arguments.cpu else max(1, min(cores // 2, torch.cuda.mem_get_info()[0] // GPU_BYTES_FOR_A_CHECK))
    with ThreadPoolExecutor(at_once) as pool:
        tables = list(pool.map(lambda part: run_part(part, device), [part for part in CHECKS if part in parts]))
    tables += [run_part(part, device) for part in BENCHMARKS if part in parts]  # each has the machine to itself

    hardware = "No GPU" if arguments.cpu else f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    versions = f"torch {torch.__version__}, Python {sys.version.split()[0]}"
    lines = [f"{hardware}, {cores} cores, {versions}; {time.monotonic() - began:.0f} s in all.", ""]
    lines += ["| part | outcome | details | seconds |", "|---|---|---|---|", *(line for own in tables for line in own)]
    arguments.out.write_text("\n".join(lines) + "\n")
    print(*lines, "", f"This table is also in {arguments.out}.", sep="\n")
    sys.exit(any("| FAILED |" in line for line in lines))


if __name__ == "__main__":
    main()
