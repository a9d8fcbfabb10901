"""One run: a learner, a budget, and the folder that records them."""

import json
import time
from contextlib import closing
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mftorch.data.files import replacing
from mftorch.errors import InputError
from mftorch.experiments.logs import Logs
from mftorch.learners.base import Learner
from mftorch.learners.checkpoint import CHECKPOINT
from mftorch.settings import checked
from mftorch.tasks.budget import Budget

SUMMARY = "summary.json"
VERSION = 1  # of the run folder


def run(
    learner: Learner,
    folder: str | PathLike[str],
    episodes: int | None = None,
    steps: int | None = None,
    eval_episodes: int | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Learn within the budget, or fit the logs of a task with no environment, and return the summary.

    `folder` gets TensorBoard events, metrics.csv and a checkpoint after every round, and summary.json at the
    end. `eval_episodes` scores the final policy. A task that declares its own number of evaluation episodes,
    as the built-in ones do, is cheap to score, and is scored after every round.
    """
    task, folder, started = learner.task, Path(folder), time.perf_counter()
    tests = task.eval_episodes if eval_episodes is None else checked("eval.episodes", eval_episodes, int, 0)
    if task.high is None and tests:
        raise InputError("eval.episodes needs a high-fidelity environment, and this task has none.")
    budget = None if task.high is None else Budget.beyond(learner.ledger, episodes, steps)
    refuse_used(folder)
    learner.save(folder / CHECKPOINT)
    scores = np.zeros(0)

    def finish_round(learner: Learner) -> None:
        nonlocal scores
        row = learner.history[-1]
        if tests and (task.eval_episodes or budget is None or budget.spent(learner.ledger)):
            learner.save(folder / CHECKPOINT)
            scores = learner.evaluate(tests)
            row |= {"eval/mean_reward": float(scores.mean()), "budget/eval_steps": learner.ledger.eval_steps}
            bar.set_postfix_str(f"return {scores.mean():.4g}", refresh=False)
        row["time/seconds"] = time.perf_counter() - started
        learner.save(folder / CHECKPOINT)
        logs.round(learner)
        bar.set_description_str("learning", refresh=False)
        bar.update((learner.ledger.high_steps if episodes is None else learner.ledger.high_episodes) - bar.n)

    unit, total = ("step", budget and budget.steps) if episodes is None else ("episode", budget and budget.episodes)
    bar = tqdm(total=total, unit=unit, desc="preparing", disable=not progress or budget is None, mininterval=0)
    with bar, closing(Logs(folder)) as logs:
        try:
            if budget is None:
                finish_round(learner.fit())
            else:
                learner.learn(episodes, steps, finish_round)
        except BaseException:
            _keep_samples(learner, folder)
            raise
        summary = _summary(learner, scores, time.perf_counter() - started)
        results = {"eval/mean_reward": scores.mean()} if len(scores) else {"train/loss": 0.0}
        logs.hyper_parameters(_hyper_parameters(learner), results, learner.ledger.high_steps)
    with replacing(folder / SUMMARY) as file:
        file.write(json.dumps(summary, indent=2).encode())
    return summary


def refuse_used(folder: Path) -> None:
    if (folder / CHECKPOINT).exists():
        raise InputError(f"{folder} already holds a run. Choose another folder.")


def _keep_samples(learner: Learner, folder: Path) -> None:
    if len(learner.target) or learner.history:
        learner.save(folder / CHECKPOINT)
    else:
        (folder / CHECKPOINT).unlink()


def _summary(learner: Learner, scores: np.ndarray, seconds: float) -> dict[str, Any]:
    last = learner.history[-1] if learner.history else {}

    def under(prefix: str) -> dict[str, float]:
        return {tag.removeprefix(prefix): value for tag, value in sorted(last.items()) if tag.startswith(prefix)}

    return {
        "version": VERSION,
        "learner": type(learner).__name__,
        "seed": learner.seed,
        "eval_return": float(scores.mean()) if len(scores) else None,
        "eval_standard_error": float(scores.std(ddof=1) / len(scores) ** 0.5) if len(scores) > 1 else None,
        "eval_episodes": len(scores),
        "score": learner.task.score,
        **asdict(learner.ledger),
        "target_samples": len(learner.target),
        "source_samples": int(last.get("budget/source_samples", 0)),
        "shares": under("weights/share/"),
        "control_variate": under("control_variate/"),
        "seconds": seconds,
    }


def _hyper_parameters(learner: Learner) -> dict[str, Any]:
    named = {"learner": type(learner).__name__, "q": type(learner.q).__name__, "seed": learner.seed}
    named |= {"gamma": learner.task.gamma, "device": learner.device}
    for prefix, options in (("learner", asdict(learner.settings)), ("q", learner.q.options())):
        named |= {f"{prefix}.{name}": value for name, value in options.items()}
    return named
