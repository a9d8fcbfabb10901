"""One run: a learner, a budget, and the folder that records them."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mftorch.data.cache import Cache
from mftorch.data.files import CHECKPOINT
from mftorch.data.journal import JOURNAL, Journal
from mftorch.errors import InputError
from mftorch.experiments.folder import PLAN, SUMMARY, locked, refuse_used, write_json
from mftorch.experiments.logs import Logs
from mftorch.experiments.operation import record_operation
from mftorch.experiments.plan import Plan
from mftorch.experiments.reports.plant_report import plant_facts
from mftorch.experiments.results import RETURN
from mftorch.learners.base import Learner
from mftorch.learners.checkpoint import load
from mftorch.solvers.progress import Progress
from mftorch.tasks.budget import Budget, Ledger
from mftorch.tasks.task import Task

_EVALUATION_JOURNAL = "evaluation.journal"
_TAPE = ".sampled"
_QUICK_SAVE_SECONDS = 10
_SOLVE_SAVE_SECONDS = {True: 3, False: 45}


def run(
    learner: Learner,
    folder: str | PathLike[str],
    episodes: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    *,
    eval_episodes: int | None = None,
    eval_points: int | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Learn within the budget, or fit the logs of a task with no environment, and return the summary.

    `folder` gets a journal of every step, TensorBoard events, metrics.csv and a checkpoint after every round,
    and summary.json at the end. The policy is scored on `eval_episodes` episodes at most `eval_points` times,
    by default at the end alone. A task that declares its own number of evaluation episodes, as the built-in
    ones do, is cheap to score, and is scored after every round.
    """
    folder, task = Path(folder), learner.task
    budget = None if task.high is None else Budget.beyond(learner.ledger, episodes, steps, seconds)
    plan = Plan.of(task, budget, eval_episodes, eval_points)
    with locked(folder):
        refuse_used(folder)
        return _Run(learner, folder, plan, progress).finish()


def resume(
    folder: str | PathLike[str],
    task: Task,
    episodes: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    *,
    eval_episodes: int | None = None,
    progress: bool = True,
    **own: Any,
) -> dict[str, Any]:
    """Go on with the run in `folder`, buying no recorded step again. A budget given here is the new total.

    `own` names your own code again, as for `mftorch.load`.
    """
    if not Path(folder, CHECKPOINT).exists():
        raise InputError(f"There is no run to resume in {folder}.")
    with locked(Path(folder)):
        return carry_on(load(folder, task, **own), Path(folder), episodes, steps, seconds, eval_episodes, progress)


def carry_on(
    learner: Learner,
    folder: Path,
    episodes: int | None,
    steps: int | None,
    seconds: float | None,
    eval_episodes: int | None,
    progress: bool,
) -> dict[str, Any]:
    """`resume`, for a learner that already holds what the folder does."""
    task, ledger = learner.task, learner.ledger
    plan = Plan.read(folder) if (folder / PLAN).exists() else Plan.of(task, None, None, None)
    if task.high is not None and (plan.budget is None or (episodes, steps, seconds) != (None, None, None)):
        plan = replace(plan, budget=(budget := Budget.beyond(Ledger(), episodes, steps, seconds)))
        if ledger.high_episodes > budget.episodes or ledger.high_steps > budget.steps:
            spent = f"{ledger.high_episodes:,} episodes and {ledger.high_steps:,} steps"
            raise InputError(f"The run has already spent {spent}. The budget given to resume is the new total.")
    if eval_episodes is not None:
        plan = Plan.of(task, plan.budget, eval_episodes, plan.eval_points)
    return _Run(learner, folder, plan, progress).finish()


@contextmanager
def journalled(learner: Learner, folder: Path, after_step: Callable[[], object] | None = None) -> Iterator[None]:
    """While this lasts, every high-fidelity step of the learner is written to the folder."""
    task, ledger, experience = learner.task, learner.ledger, learner.experience
    with locked(folder), ExitStack() as stack:

        def journal(name: str, done: int) -> Journal:
            return stack.enter_context(closing(Journal(folder / name, task.layout.names, task.actions.facts, done)))

        try:
            if task.high is not None and not learner.quick_rounds:
                experience.journal = journal(JOURNAL, ledger.high_steps)
                if experience.journal.steps != ledger.high_steps:
                    counts = f"{experience.journal.steps:,} steps, but the checkpoint has {ledger.high_steps:,}"
                    raise InputError(f"{folder / JOURNAL} holds {counts}. Move it away, and a new one is started.")
            if task.high is not None and task.high.batch is None:
                experience.evaluation_journal = journal(_EVALUATION_JOURNAL, ledger.eval_steps)
                ledger.eval_steps = max(ledger.eval_steps, experience.evaluation_journal.steps)
            experience.after_step = after_step
            yield
        finally:
            experience.journal = experience.evaluation_journal = experience.after_step = None


class _Run:
    def __init__(self, learner: Learner, folder: Path, plan: Plan, progress: bool):
        self.learner, self.folder, self.plan, self.progress = learner, folder, plan, progress
        self.saved = time.perf_counter()
        self.started = self.saved - (learner.history[-1].get("time/seconds", 0) if learner.history else 0)
        self.unit, total = "episodes", None
        if plan.budget is not None:
            self.unit = next(iter(plan.budget.left(learner.ledger)))
            total = getattr(plan.budget, self.unit)
        shown = progress and plan.budget is not None
        self.bar = tqdm(
            desc="preparing the cheap data" if learner.has_cheap_data else "preparing",
            total=total,
            unit=self.unit[:-1],
            initial=self._used(),
            miniters=0,
            disable=not shown,
        )

    def finish(self) -> dict[str, Any]:
        learner, folder, plan = self.learner, self.folder, self.plan
        with self.bar, self._watching():
            # Input faults come out here, while the folder is still free for another try.
            learner.prepare()
            plan.write(folder)
            (folder / SUMMARY).unlink(missing_ok=True)
            if not (folder / CHECKPOINT).exists():
                learner.save(folder / CHECKPOINT)
            with journalled(learner, folder, self._show), closing(Logs(folder, learner)) as self.logs:
                self.bar.set_description_str("learning")
                learner.progress.log, learner.progress.save = self.logs.simulated_return, self._save_solve
                if plan.budget is not None:
                    learner.learn(callback=self._round, **plan.budget.left(learner.ledger))  # type: ignore[arg-type]
                elif learner.values is None or learner.unfitted:
                    self._round(learner.fit())
                if learner.values is None:
                    raise InputError("The budget is 0, and there is no data to fit without spending any.")
                if plan.eval_episodes and learner.history[-1].get("eval/episodes") != plan.eval_episodes:
                    self.logs.scalars(self._evaluate())
                self._save()
                self.logs.draw_policy()
                self.logs.hyper_parameters()
        write_json(
            folder / SUMMARY, summary := self._summary() | plant_facts(learner) | record_operation(learner, folder)
        )
        return summary

    @contextmanager
    def _watching(self) -> Iterator[None]:
        usual, self.learner.progress = self.learner.progress, Progress()
        self.learner.progress.shown, self.learner.progress.tape = self.progress, Cache(self.folder / _TAPE)
        try:
            yield
        finally:
            self.learner.progress = usual

    def _save_solve(self, exact: bool) -> None:
        """Within a solve. A point from which it would go on exactly as it has is worth saving sooner."""
        if time.perf_counter() - self.saved > _SOLVE_SAVE_SECONDS[exact]:
            self.logs.writer.flush()
            self.learner.save(self.folder / CHECKPOINT)
            self.saved = time.perf_counter()

    def _round(self, learner: Learner) -> None:
        if self.plan.eval_episodes and self._due():
            self._evaluate()
        learner.history[-1]["time/seconds"] = time.perf_counter() - self.started
        self.logs.scalars(learner.history[-1])
        if not learner.quick_rounds or time.perf_counter() - self.saved > _QUICK_SAVE_SECONDS:
            self.logs.pictures()
            self._save()
        self._show()

    def _show(self) -> None:
        self.bar.update(self._used() - self.bar.n)

    def _due(self) -> bool:
        """Whether to score the policy now. The last of a set number of points waits until the policy is saved."""
        points = self.plan.eval_points
        if points is None:
            return True
        done = sum(RETURN in row for row in self.learner.history)
        passed = self.plan.points_passed(self.learner.ledger)
        earlier = max((row.get("eval/point", 0) for row in self.learner.history), default=0)
        return done < points - 1 and earlier < passed < points

    def _evaluate(self) -> dict[str, float]:
        scores, ledger = self.learner.evaluate(self.plan.eval_episodes), self.learner.ledger
        results = {RETURN: float(scores.mean()), "eval/episodes": len(scores), "budget/eval_steps": ledger.eval_steps}
        if len(scores) > 1:
            results["eval/standard_error"] = float(scores.std(ddof=1)) / len(scores) ** 0.5
        if self.plan.eval_points is not None:
            results["eval/point"] = self.plan.points_passed(ledger)
        self.learner.history[-1].update(results)
        self.bar.set_postfix_str(f"return {scores.mean():.4g}", refresh=False)
        return results

    def _save(self) -> None:
        # The logs go first: a round that has no checkpoint is done again, and its logs are then replaced.
        self.logs.flush()
        self.learner.save(self.folder / CHECKPOINT)
        self.saved = time.perf_counter()
        shutil.rmtree(self.folder / _TAPE, ignore_errors=True)

    def _used(self) -> float:
        return round(getattr(self.learner.ledger, f"high_{self.unit}"), 1)

    def _summary(self) -> dict[str, Any]:
        learner, last = self.learner, self.learner.history[-1]

        def under(prefix: str) -> dict[str, float]:
            return {tag.removeprefix(prefix): value for tag, value in sorted(last.items()) if tag.startswith(prefix)}

        return {
            "learner": type(learner).__name__,
            "seed": learner.seed,
            "eval_return": last.get(RETURN),
            "eval_standard_error": last.get("eval/standard_error"),
            "eval_episodes": last.get("eval/episodes", 0),
            "score": learner.task.score,
            **learner.ledger.counts(),
            "high_seconds": learner.ledger.high_seconds,
            "target_samples": int(last.get("budget/target_samples", learner.ledger.high_steps)),
            "source_samples": int(last.get("budget/source_samples", 0)),
            "chosen": learner.chosen(),
            "simulated_return": next(
                (row["solver/return"] for row in learner.history[::-1] if "solver/return" in row), None
            ),
            "shares": under("weights/share/"),
            "set_aside": list(learner.set_aside),
            "changes": learner.changes,
            "control_variate": under("control_variate/"),
            "seconds": time.perf_counter() - self.started,
        }
