"""What a run may spend, and when its policy is scored."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

from mftorch.errors import InputError
from mftorch.experiments.folder import PLAN, read_json, write_json
from mftorch.settings import checked
from mftorch.tasks.budget import Budget, Ledger
from mftorch.tasks.task import Task


@dataclass(frozen=True)
class Plan:
    budget: Budget | None  # None where there is no environment
    eval_episodes: int
    eval_points: int | None  # None: after every round

    @classmethod
    def of(cls, task: Task, budget: Budget | None, episodes: int | None, points: int | None) -> Plan:
        episodes = task.eval_episodes if episodes is None else checked("eval.episodes", episodes, int, 0)
        if task.high is None and episodes:
            raise InputError("eval.episodes needs a high-fidelity environment, and this task has none.")
        points = checked("eval.points", points, int, 1) if points is not None else None if task.eval_episodes else 1
        return cls(budget, episodes, points)

    def write(self, folder: Path) -> None:
        limits = self.budget and {unit: limit for unit, limit in asdict(self.budget).items() if limit < math.inf}
        write_json(folder / PLAN, asdict(self) | {"budget": limits})

    @classmethod
    def read(cls, folder: Path) -> Plan:
        saved = read_json(folder / PLAN)
        try:
            budget = saved["budget"] and Budget.beyond(
                Ledger(), **dict.fromkeys(("episodes", "steps")) | saved["budget"]
            )
            points = saved["eval_points"] and checked("eval_points", saved["eval_points"], int, 1)
            return cls(budget, checked("eval_episodes", saved["eval_episodes"], int, 0), points)
        except (KeyError, TypeError, InputError) as error:
            raise InputError(f"{folder / PLAN} is damaged: {error!r}") from None

    def points_passed(self, ledger: Ledger) -> int:
        """The evaluation points lie at the whole budget, a half of it, a quarter, and so on."""
        assert self.budget is not None and self.eval_points is not None
        return sum(self.budget.share_spent(ledger) >= 0.5**point for point in range(self.eval_points))
