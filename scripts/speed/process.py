"""Measuring one job of the speed benchmark in a process of its own, on one thread."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")


@dataclass(frozen=True)
class Measured:
    """Of a whole process, start-up included."""

    cpu: float
    wall: float
    gigabytes: float
    printed: str

    @property
    def figures(self) -> dict[str, Any]:
        """Those that the job took itself."""
        return json.loads(self.printed.splitlines()[-1])

    def __getitem__(self, name: str) -> Any:
        return self.figures[name]


def _environment() -> dict[str, str]:
    """A peer's Python has not installed this project, and must still find the jobs."""
    paths = filter(None, [str(Path(__file__).resolve().parents[2]), os.environ.get("PYTHONPATH")])
    return os.environ | ONE_THREAD | {"PYTHONPATH": os.pathsep.join(paths)}


def measure(command: Sequence[object], folder: Path, fails: bool = False) -> Measured:
    words, started = list(map(str, command)), time.perf_counter()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(words, cwd=folder, env=_environment(), stdout=out, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode, wall = os.waitstatus_to_exitcode(status), time.perf_counter() - started
        out.seek(0)
        errors.seek(0)
        if bool(child.returncode) != fails:
            raise RuntimeError(f"{' '.join(words)} ended with {child.returncode}:\n{errors.read()[-3000:]}")
        peak = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
        return Measured(usage.ru_utime + usage.ru_stime, wall, peak, out.read())


def timed(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    started = clock()
    work()
    return clock() - started


def rate(work: Callable[[], int], seconds: float) -> float:
    """How much `work` does in a CPU second. It returns its count, and its first call warms up."""
    work()
    count, started = 0, time.process_time()
    while (spent := time.process_time() - started) < seconds:
        count += work()
    return count / spent


def serve(jobs: dict[str, Any]) -> None:
    """Do the job that the command line names, and print its figures."""
    print(json.dumps(jobs[sys.argv[1]](**json.loads(sys.argv[2]))))
