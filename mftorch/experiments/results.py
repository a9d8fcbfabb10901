"""Reading back what runs wrote."""

import csv
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from mftorch.data.files import CHECKPOINT
from mftorch.errors import InputError
from mftorch.experiments.folder import CONFIG, FAILURE, METRICS, PLAN, SUMMARY, SWEEP, read_json

STEP = "budget/high_steps"
RETURN = "eval/mean_reward"
METHOD_NAMES = {
    "high_only": "high fidelity alone",
    "cheap_only": "cheap data alone",
    "controller": "the controller",
    "pooled": "pooled, unweighted",
    "fine_tuned": "pre-trained, fine-tuned",
}


@dataclass
class RunRecord:
    folder: Path
    group: str = ""
    seed: int | None = None
    summary: dict[str, Any] = field(default_factory=dict)
    failure: str | None = None
    metrics: dict[str, np.ndarray] = field(default_factory=dict)  # NaN where a round has no entry

    def curve(self, tag: str) -> tuple[np.ndarray, np.ndarray]:
        """The high-fidelity steps at which `tag` was logged, and its values."""
        values = self.metrics.get(tag, np.zeros(0))
        return self.metrics.get(STEP, values)[: len(values)][np.isfinite(values)], values[np.isfinite(values)]


@dataclass
class Results:
    folder: Path
    kind: str  # run, sweep or comparison
    runs: list[RunRecord]
    interrupted: bool = False  # so some runs may have no folder yet

    @property
    def groups(self) -> dict[str, list[RunRecord]]:
        """The runs that differ in their seed alone."""
        return {
            name: [run for run in self.runs if run.group == name] for name in dict.fromkeys(r.group for r in self.runs)
        }


def read_results(folder: Path) -> Results:
    if (folder / PLAN).exists() or (folder / CHECKPOINT).exists():
        run = _read_run(folder)
        run.group = run.summary.get("learner", "run")
        return Results(folder, "run", [run])
    facts = read_json(folder / SWEEP) if (folder / SWEEP).exists() else {}
    if "methods" in facts:
        runs = [(m, s, _read_run(folder / f"method={m},seed={s}")) for m in facts["methods"] for s in facts["seeds"]]
        learner = next((run.summary["learner"] for m, _, run in runs if m == "learner" and run.summary), "the learner")
        for method, seed, run in runs:
            run.group, run.seed = METHOD_NAMES.get(method, learner), seed
        return Results(folder, "comparison", [run for _, _, run in runs])
    marks = (path.parent for name in (PLAN, FAILURE, ".hydra") for path in folder.glob(f"*/{name}"))
    if not (records := [_read_run(path) for path in sorted(set(marks))]):
        raise InputError(f"There is no run, sweep or comparison in {folder}.")
    for run in records:
        # Runs are pooled only if what was swept, or else their folder's name, differs in the seed alone.
        given = _yaml(run.folder / ".hydra" / "overrides.yaml") or []
        swept = [
            text for text in given if text.split("=")[0] in facts.get("swept", ()) and not text.startswith("seed=")
        ]
        run.group = ", ".join(swept) if facts else re.sub(r"(^|[,_-])seed[=_-]?\d+", "", run.folder.name)
    learner = next((run.summary["learner"] for run in records if run.summary), "the learner")
    for run in records:
        run.group = run.group or learner
    records.sort(key=lambda run: (run.group, run.seed or 0))
    return Results(folder, "sweep", records, interrupted=not facts.get("launched", True))


def _read_run(folder: Path) -> RunRecord:
    run = RunRecord(folder)
    if (folder / FAILURE).exists():
        run.failure = (folder / FAILURE).read_text(encoding="utf-8").split("\n\n")[0]
    elif (folder / SUMMARY).exists():
        run.summary = read_json(folder / SUMMARY)
    else:
        run.failure = "It did not finish."
    config = _yaml(folder / CONFIG) or _yaml(folder / ".hydra" / CONFIG) or {}
    run.seed = run.summary.get("seed", config.get("seed"))
    if (folder / METRICS).exists():
        try:
            with (folder / METRICS).open(encoding="utf-8", newline="") as file:
                columns = zip(*csv.reader(file), strict=True)
            run.metrics = {tag: np.array([float(cell or "nan") for cell in cells]) for tag, *cells in columns}
        except (ValueError, csv.Error) as error:
            raise InputError(f"Cannot read {folder / METRICS}: {error}") from None
    return run


def _yaml(path: Path) -> Any:
    try:
        return yaml.safe_load(path.read_bytes()) if path.exists() else None
    except yaml.YAMLError as error:
        raise InputError(f"Cannot read {path}: {error}") from None


def held_curves(runs: list[RunRecord], tag: str, steps: np.ndarray) -> np.ndarray:
    """(runs, steps) each run's latest value at or before each step, and NaN before its first."""
    rows = []
    for run in runs:
        at, values = run.curve(tag)
        rows.append(np.r_[np.nan, values][np.searchsorted(at, steps, side="right")])
    return np.array(rows)


def logged_steps(runs: list[RunRecord], tag: str, most: int = 300) -> np.ndarray:
    steps = np.unique(np.concatenate([run.curve(tag)[0] for run in runs] or [np.zeros(0)]))
    return steps[np.linspace(0, len(steps) - 1, most).round().astype(int)] if len(steps) > most else steps
