"""The table and the verdict of a sweep or a comparison."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from mftorch.estimators.bootstrap import bootstrap_interquartile_mean, bootstrap_mean, percentile_bounds, resampled_rows
from mftorch.estimators.intervals import Interval
from mftorch.experiments.results import METHOD_NAMES, RETURN, Results, RunRecord, held_curves, logged_steps
from mftorch.experiments.text import relation

_ALONE = METHOD_NAMES["high_only"]


@dataclass
class Row:
    name: str
    finished: list[RunRecord]
    failed: list[RunRecord]
    scores: dict[int | None, float]  # by seed
    difference: Interval | None = None  # the learner's return minus this one's, paired by seed

    def __post_init__(self) -> None:
        values = np.array(
            [run.summary["eval_return"] for run in self.finished if run.summary["eval_return"] is not None]
        )
        self.mean = bootstrap_mean(values) if len(values) else None
        self.interquartile_mean = bootstrap_interquartile_mean(values) if len(values) else None
        self.worst = float(values.min()) if len(values) else None
        self.steps = float(np.mean([run.summary["high_steps"] for run in self.finished])) if self.finished else None

    @property
    def verdict(self) -> str:
        if self.difference is None:
            return ""
        return "better" if self.difference.low > 0 else "worse" if self.difference.high < 0 else "not significant"


class Comparison:
    """In a comparison the first row is the learner, and the others are set against it."""

    title, note = "Final return", "Brackets hold 95% bootstrap intervals over seeds."

    def __init__(self, results: Results):
        self.paired = results.kind == "comparison"
        self.interrupted, self.rows = results.interrupted, []
        for name, runs in results.groups.items():
            finished = [run for run in runs if not run.failure]
            scores = {run.seed: run.summary["eval_return"] for run in finished}
            self.rows.append(Row(name, finished, [run for run in runs if run.failure], scores))
        ours = self.rows[0].scores
        for row in self.rows[1:] if self.paired else []:
            if gaps := [ours[seed] - score for seed, score in row.scores.items() if seed in ours]:
                row.difference = bootstrap_mean(np.array(gaps))

    def headline(self) -> list[str]:
        interrupted = ["FAILED to finish: runs that the sweep never started are missing here."] * self.interrupted
        return interrupted + self.verdicts() + self._mishaps()

    def verdicts(self) -> list[str]:
        ours, alone, sentences = self.rows[0], next((row for row in self.rows if row.name == _ALONE), None), []
        for row in self.rows:
            if row.name == METHOD_NAMES["controller"] and row.difference is not None:
                lead = shown(row.difference, "+")
                sentences.append(f"{ours.name} is {relation(row.difference)} the controller: it leads by {lead}.")
        if self.paired and alone is not None and alone.difference is not None:
            gap = f"the difference in final return from {_ALONE} is {shown(alone.difference, '+')}"
            answer = {"better": "The cheap data helped", "worse": "The cheap data did harm"}
            sentences.append(f"{answer.get(alone.verdict, 'The effect of the cheap data is not significant')}: {gap}.")
            sentences.append("No high-fidelity steps were saved." if alone.verdict == "worse" else _saving(ours, alone))
        return sentences

    def _mishaps(self) -> list[str]:
        sentences = []
        for row in self.rows:
            aside = Counter(name for run in row.finished for name in run.summary.get("set_aside", ()))
            if aside:
                share = f" in {{}} of {len(row.finished)} runs" if len(row.finished) > 1 else ""
                names = ", ".join(name + share.format(count) for name, count in aside.most_common())
                sentences.append(f"{row.name}'s last fit set aside, as misleading: {names}.")
            if row.failed:
                seeds = ", ".join(str(run.seed) for run in row.failed)
                sentences.append(
                    f"FAILED: {row.name}, seed {seeds}. Its figures rest on the other {len(row.finished)} runs alone, "
                    f"and may flatter it. First cause: {row.failed[0].failure}"
                )
        return sentences

    def table(self) -> list[list[str]]:
        """For reading. Brackets hold 95% bootstrap intervals."""
        lines = [["Method", "Seeds", "Steps", "Mean return", "Interquartile mean", "Worst"]]
        lines[0] += [f"{self.rows[0].name} minus this", f"{self.rows[0].name} is"] if self.paired else []
        for row in self.rows:
            seeds = f"{len(row.finished)}" + (f" of {len(row.finished) + len(row.failed)}" if row.failed else "")
            steps, worst = (
                ("" if row.steps is None else f"{row.steps:,.0f}"),
                ("" if row.worst is None else f"{row.worst:.4g}"),
            )
            lines.append([row.name, seeds, steps, shown(row.mean), shown(row.interquartile_mean), worst])
            lines[-1] += [shown(row.difference, "+"), row.verdict] if self.paired else []
        return lines

    def numbers(self) -> list[list[object]]:
        """The table for a spreadsheet."""
        intervals = ("mean", "interquartile_mean", "difference")
        ends = [f"{name}{end}" for name in intervals for end in ("", "_low", "_high")]
        lines: list[list[object]] = [["method", "finished", "failed", "high_steps", "worst", *ends, "verdict"]]
        for row in self.rows:
            values = [value for name in intervals for value in getattr(row, name) or (None,) * 3]
            finite = [value if value is not None and np.isfinite(value) else None for value in values]
            lines.append([row.name, len(row.finished), len(row.failed), row.steps, row.worst, *finite, row.verdict])
        return lines

    def __str__(self) -> str:
        table = self.table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in table]
        return "\n".join([*lines, self.note, "", *self.headline()])


def shown(interval: Interval | None, sign: str = "") -> str:
    if interval is None:
        return ""
    estimate, low, high = (f"{value:{sign},.0f}" if abs(value) >= 1000 else f"{value:{sign}.4g}" for value in interval)
    return f"{estimate} [{low}, {high}]" if np.isfinite(interval.low) else estimate


def steps_to_same_return(ours: np.ndarray, theirs: np.ndarray, steps: np.ndarray) -> tuple[float, float, float]:
    """The lower of two mean curves' final returns, and the step at which each curve first reaches it."""
    level = min(ours[-1], theirs[-1])
    return level, steps[np.argmax(ours >= level)], steps[np.argmax(theirs >= level)]


def _saving(ours: Row, alone: Row) -> str:
    pairs = [[run for run in a.finished if run.seed in b.scores] for a, b in ((ours, alone), (alone, ours))]
    if all(len(run.curve(RETURN)[0]) < 2 for run in pairs[0] + pairs[1]):
        return "High-fidelity steps saved: unknown, because each run was scored only once."
    steps = logged_steps(pairs[0] + pairs[1], RETURN)
    mine, theirs = (held_curves(runs, RETURN, steps) for runs in pairs)
    level, needed, needed_alone = steps_to_same_return(mine.mean(0), theirs.mean(0), steps)
    drawn = [
        steps_to_same_return(mine[rows].mean(0), theirs[rows].mean(0), steps)
        for rows in resampled_rows(len(mine), 1000)
    ]
    low, high = percentile_bounds(np.array([slow - fast for _, fast, slow in drawn]), len(mine))
    # A bootstrap over fewer than 6 pairs cannot reach the 5% level: all agree in sign by chance too often.
    significant = (low > 0 or high < 0) and len(mine) >= 6
    saved = shown(Interval(needed_alone - needed, low, high))
    return (
        f"High-fidelity steps saved: {saved}{'' if significant else ', not significant'}. "
        f"A mean return of {level:.4g} took {ours.name} {needed:,.0f} steps, and {_ALONE} {needed_alone:,.0f}."
    )
