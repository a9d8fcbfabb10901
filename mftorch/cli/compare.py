"""`mftorch compare`: a learner against its baselines, as one sweep."""

from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from mftorch.cli.config import Line, check_values
from mftorch.cli.sweep import require_complete, sweep
from mftorch.errors import InputError, suggestion
from mftorch.settings import checked

if TYPE_CHECKING:
    from mftorch.tasks.task import Task

_EVAL_POINTS = 5  # on a user's own system, where scoring costs
_REPLAYED_SEEDS = 3  # a replay's intervals are over years, and further seeds add no weather


def main(arguments: list[str]) -> None:
    parser = ArgumentParser(
        "mftorch compare",
        description="Run a learner and its baselines over seeds, at the same high-fidelity budget.",
        epilog="Example: mftorch compare env=puddle budget.episodes=10 compare.seeds=20",
    )
    parser.add_argument("--dry-run", action="store_true", help="state the cost, and stop")
    line, options = Line.of_command(parser, arguments)
    if line.sets("method") or any(override.is_sweep_override() for override in line.parsed()):
        raise InputError("compare sweeps over methods and seeds itself. Use compare.baselines and compare.seeds.")
    check_values(config := line.compose())
    first = checked("seed", config.seed, int, 0)
    seeds = range(first, first + checked("compare.seeds", config.compare.seeds, int, 2))
    task = _task(config)
    methods = ["learner", *dict.fromkeys(config.compare.baselines)]
    if task.loop is not None and not line.sets("compare.baselines"):
        # A policy that no real step has corrected is not let loose on a system that has limits.
        cheap = ["high_only", *["cheap_only"] * (task.loop.safe is None)] * bool(task.sources or task.simulators)
        methods = ["learner", *["controller"] * task.loop.controlled, *cheap]
    if task.equations is not None:
        seeds = seeds if line.sets("compare.seeds") else seeds[:_REPLAYED_SEEDS]
        # With equations, fine-tuning on the target's inputs ends where those alone do.
        methods = [name for name in methods if name != "fine_tuned"] if task.sources else methods[:1]
        print(f"{len(methods)} methods on {len(seeds)} seeds, scored by replay of the held-out logs.", flush=True)
    else:
        if not task.eval_episodes and config.eval.points is None:
            line, config.eval.points = line.plus(f"eval.points={_EVAL_POINTS}"), _EVAL_POINTS
        print(_cost(config, task, methods, len(seeds)), flush=True)
    if options.dry_run:
        return
    # The user's own system may allow one client at a time, so only built-in tasks run in parallel unasked.
    if task.eval_episodes and not line.sets("hydra/launcher"):
        line = line.plus("hydra/launcher=joblib")
    line.overrides[:] = [text for text in line.overrides if not text.startswith("seed=")]
    line = line.plus(f"seed=range({seeds.start},{seeds.stop})", f"method=choice({','.join(methods)})")
    folder = sweep(line, {"methods": methods, "seeds": list(seeds)})

    from mftorch.experiments.evaluation.replay_comparison import comparison_of
    from mftorch.experiments.reports.report import report
    from mftorch.experiments.results import read_results

    print(f"\n{comparison_of(read_results(folder))}\n\nReport: {report(folder)}")
    require_complete(folder)


def _task(config: DictConfig) -> "Task":
    """The task, once everything that can be checked without a high-fidelity step has been."""
    from mftorch.cli.build import METHODS, build_learner
    from mftorch.experiments.evaluation.replay import why_no_replay
    from mftorch.tasks.logs import LogsTask

    for name in config.compare.baselines:
        if name not in METHODS[1:]:
            raise InputError(f"There is no baseline '{name}'. {suggestion(str(name), METHODS[1:])}")
    learner = build_learner(config, str(Path.cwd()))
    task = learner.task
    if isinstance(task, LogsTask) and task.equations is not None:
        if refusal := why_no_replay(task):
            raise InputError(f"compare scores policies by replay, and the logs cannot support one: {refusal}")
        return task
    if task.high is None:
        raise InputError(
            "compare scores policies in an environment, or by replay through env.dynamics, and this task has neither. "
            "See mftorch evaluate."
        )
    task.close()
    if not (task.sources or task.simulators or task.controller):
        raise InputError("The task has no cheap data to compare. Give env.low or env.sources.")
    if not (task.eval_episodes if config.eval.episodes is None else config.eval.episodes):
        raise InputError(
            "compare has to score policies on your system. Say how many episodes each time: eval.episodes=10."
        )
    return task


def _cost(config: DictConfig, task: "Task", methods: list[str], seeds: int) -> str:
    from mftorch.cli.job import UNTAUGHT, budget_of

    assert task.high is not None
    learning = seeds * sum(method not in UNTAUGHT for method in methods)
    limits = zip(("episodes", "steps", "seconds"), budget_of(config), strict=True)
    amounts = [
        f"{learning * checked(unit, limit, float, 0):,.0f} {unit}" for unit, limit in limits if limit is not None
    ]
    each = checked("eval.episodes", config.eval.episodes or task.eval_episodes, int, 1)
    scoring = f"{each:,} episodes after every round"
    if config.eval.points is not None:
        times = learning * checked("eval.points", config.eval.points, int, 1) + seeds * len(methods) - learning
        scoring = f"at most {times * each:,} episodes"
    length = f" An episode has at most {task.high.horizon:,} steps." if task.high.horizon else ""
    return (
        f"{len(methods)} methods on {seeds} seeds. High-fidelity cost: "
        f"at most {' or '.join(amounts)} for learning, and {scoring} for scoring.{length}"
    )
