"""The table and the verdict of runs that were scored by replay. Their intervals are over years, and not over seeds."""

import numpy as np

from mftorch.estimators.intervals import Interval
from mftorch.experiments.evaluation.comparison import Comparison, shown
from mftorch.experiments.evaluation.replay import POLICY, Replay, interval_of
from mftorch.experiments.results import METHOD_NAMES, Results, RunRecord
from mftorch.experiments.text import relation


def comparison_of(results: Results) -> Comparison:
    """Replays can be set side by side only if they score the same periods against the same record."""
    replays = [_replay(run) for run in results.runs if run.summary]
    bases = [one and (one.periods, {**one.costs, POLICY: None}) for one in replays]
    return (
        ReplayComparison(results) if bases and bases[0] and bases.count(bases[0]) == len(bases) else Comparison(results)
    )


class ReplayComparison(Comparison):
    """The first row is set against the others, the record and any controller."""

    def __init__(self, results: Results):
        super().__init__(results)
        replays = {row.name: list(filter(None, map(_replay, row.finished))) for row in self.rows if row.finished}
        first, self.seeds = next(iter(replays.values()))[0], {name: len(runs) for name, runs in replays.items()}
        self.costs = {name: np.mean([run.costs[POLICY] for run in runs], 0) for name, runs in replays.items()}
        self.costs |= {name: np.array(costs) for name, costs in first.costs.items() if name != POLICY}
        self.ours, self.unit = next(iter(self.costs)), first.unit
        self.title = f"Cost a {first.unit}"
        self.note = (
            f"A cost is minus the sum of the rewards, averaged over seeds. Brackets hold 95% intervals over the "
            f"{len(first.periods)} replayed {first.unit}s, by which savings are paired."
        )

    def saving(self, name: str) -> Interval:
        return interval_of(self.costs[name] - self.costs[self.ours])

    def verdicts(self) -> list[str]:
        if not self.paired:
            return []
        others = {METHOD_NAMES["high_only"]: "learning from the target's logs alone"}
        others |= {name: f"the {name}" for name in self.costs if name not in self.seeds}
        return [
            f"{self.ours} is {relation(self.saving(name))} {what}: "
            f"it saves {shown(self.saving(name), '+')} a {self.unit}."
            for name, what in others.items()
            if name in self.costs and name != self.ours
        ]

    def table(self) -> list[list[str]]:
        lines = [["Method", "Seeds", self.title, f"Worst {self.unit}", f"{self.ours} saves"]]
        for name, costs in self.costs.items():
            saving = "" if name == self.ours else shown(self.saving(name), "+")
            worst = shown(Interval(costs.max(), -np.inf, np.inf))
            lines.append([name, str(self.seeds.get(name, "")), shown(interval_of(costs)), worst, saving])
        return lines

    def numbers(self) -> list[list[object]]:
        ends = [f"{name}{end}" for name in ("cost", "saving") for end in ("", "_low", "_high")]
        lines: list[list[object]] = [["method", "finished", "worst", *ends]]
        for name, costs in self.costs.items():
            values = [value if np.isfinite(value) else None for value in (*interval_of(costs), *self.saving(name))]
            lines.append([name, self.seeds.get(name), float(costs.max()), *values])
        return lines


def _replay(run: RunRecord) -> Replay | None:
    facts = run.summary.get("logs", {}).get("replay")
    return Replay(**facts) if facts and not facts["refusal"] else None
