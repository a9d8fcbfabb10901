"""One run of the learning benchmark, the file that keeps every run, and the pool that makes the missing ones."""

import json
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from mftorch import envs
from mftorch.data.cache import Cache
from mftorch.envs import puddle, suite
from mftorch.errors import MftorchWarning
from mftorch.experiments.evaluation import exact
from mftorch.learners.base import Learner
from mftorch.learners.catalogue import LEARNERS, built_in
from mftorch.tasks.task import Task
from scripts.learning import rule
from scripts.learning.plan import SUITE_LOW_STEPS

WITHOUT_CHEAP_DATA = {"iwfqi": "fqi", "mfmc": "mc"}
EARLIER = 1 / 3  # a run is also scored after the first round that has spent this share of its budget


@dataclass(frozen=True)
class Run:
    """`task` is a built-in's name, `synthetic/SNR`, `nas`, `puddle/1+2` for those sources as simulators, or
    `suite/NAME/GAP`, where several gaps joined by `+` are several simulators."""

    task: str
    learner: str
    budgets: tuple[int, ...]  # it is scored at each of these totals
    unit: str = "episodes"
    settings: tuple[tuple[str, Any], ...] = ()
    until_bar: bool = False  # score it after every round, and stop at the suite's bar

    @property
    def key(self) -> str:
        budget = f"{'up to ' * self.until_bar}{','.join(map(str, self.budgets))} {self.unit}"
        return " ".join([self.task, self.learner, *(f"{name}={value}" for name, value in self.settings), budget])


@dataclass
class Outcome:
    key: str
    seed: int
    scores: dict[str, float] = field(default_factory=dict)  # under each budget, and under "earlier"
    curve: list[tuple[int, float]] = field(default_factory=list)  # steps and score, wherever it was scored
    passed: bool = False
    set_aside: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)  # of the last round
    seconds: float = 0.0
    error: str = ""


class _PassedError(Exception):
    """Ends a call of `learn` from its callback."""


def make_task(name: str, seed: int, data: Path) -> Task:
    match name.split("/"):
        case ["suite", family, gaps] if "+" in gaps:
            return envs.suite_task(family, low=[suite.suite_env(family, gap) for gap in gaps.split("+")])
        case ["suite", family, gap]:
            return envs.suite_task(family, gap)
        case ["synthetic", ratio]:
            return envs.synthetic_task(snr_db=float(ratio), seed=seed)
        case ["nas"]:
            return envs.nas_task(data / "nasbench201")
        case ["puddle", numbers]:
            return envs.puddle_task(low=[envs.PuddleWorld(**puddle.SOURCES[int(n) - 1]) for n in numbers.split("+")])
    return getattr(envs, f"{name}_task")()


def evaluated(name: str, learner: Learner) -> float:
    match name.split("/"):
        case ["suite", family, _]:
            return rule.score(family, learner.predict, learner.seed)
        case ["synthetic", _] | ["nas"]:
            return exact.performance(learner).score
    return float(learner.evaluate(learner.task.eval_episodes).mean())


def _learn(run: Run, learner: Learner, outcome: Outcome) -> None:
    def scored() -> float:
        if not outcome.curve or outcome.curve[-1][0] != learner.ledger.high_steps:
            outcome.curve.append((learner.ledger.high_steps, evaluated(run.task, learner)))
        return outcome.curve[-1][1]

    def spent() -> int:
        return getattr(learner.ledger, f"high_{run.unit}")

    def after_round(_: Learner) -> None:
        if run.until_bar:
            outcome.passed = bool(scored() >= rule.bar(run.task.split("/")[1]))
            if outcome.passed:
                raise _PassedError
        elif "earlier" not in outcome.scores and EARLIER * run.budgets[-1] <= spent() < run.budgets[-1]:
            outcome.scores["earlier"] = scored()

    with suppress(_PassedError):
        if run.until_bar:
            learner.learn(steps=0, callback=after_round)
            if not learner.starts_from_cheap_data:
                learner.values = None  # as in a run that was not asked for a policy before its first step
                learner.history.clear()
        for budget in run.budgets:
            more: dict[str, Any] = {run.unit: budget - spent()}
            learner.learn(**more, callback=after_round)
            outcome.scores[str(budget)] = scored()


def perform(run: Run, seed: int, data: Path, shared: Path) -> Outcome:
    """A run that fails is kept with its error, so that the table can say so."""
    outcome, began = Outcome(run.key, seed), time.process_time()
    try:
        task = make_task(run.task, seed, data)
        given = task.without_cheap_data() if run.learner in WITHOUT_CHEAP_DATA.values() else task
        slow = {"low_steps": SUITE_LOW_STEPS} if run.task.startswith("suite/") and given is task else {}
        learner = built_in(LEARNERS, run.learner)(given, seed=seed, **slow, **dict(run.settings))
        learner.progress.shown = False
        learner.cache = Cache(shared, f"{run.task} {seed}" if run.task.startswith("synthetic") else run.task)
        _learn(run, learner, outcome)
        outcome.set_aside, outcome.metrics = list(learner.set_aside), learner.history[-1]
        task.close()
    except Exception as error:
        traceback.print_exc()
        outcome.error = f"{type(error).__name__}: {error}"
    outcome.seconds = time.process_time() - began
    return outcome


class Store:
    """One line of JSON a run. A later line replaces an earlier one, and a line that a kill cut short is skipped."""

    def __init__(self, path: Path):
        self.path = path
        self.outcomes: dict[tuple[str, int], Outcome] = {}
        for line in path.read_text().splitlines() if path.exists() else []:
            with suppress(json.JSONDecodeError):
                outcome = Outcome(**json.loads(line))
                self.outcomes[outcome.key, outcome.seed] = outcome

    def get(self, run: Run, seed: int) -> Outcome | None:
        """The outcome, if the run finished."""
        outcome = self.outcomes.get((run.key, seed))
        return None if outcome is None or outcome.error else outcome

    def add(self, outcome: Outcome) -> None:
        self.outcomes[outcome.key, outcome.seed] = outcome
        with self.path.open("a") as file:
            file.write("\n" + json.dumps(asdict(outcome)))


def _start_worker() -> None:
    torch.set_num_threads(1)
    threadpool_limits(1)
    warnings.simplefilter("ignore", MftorchWarning)


def perform_all(jobs: list[tuple[Run, int]], store: Store, data: Path, workers: int, seconds: float) -> None:
    """In the order given. No run starts once `seconds` of CPU time are spent."""
    shared = store.path.with_name("shared")
    shared.mkdir(exist_ok=True)
    waiting: Iterator[tuple[Run, int]] = iter(jobs)
    running: set[Future[Outcome]] = set()
    done, spent = 0, 0.0
    with ProcessPoolExecutor(workers, get_context("spawn"), _start_worker) as pool:
        while True:
            free = workers - len(running) if spent < seconds else 0
            running |= {pool.submit(perform, *job, data, shared) for job in islice(waiting, free)}
            if not running:
                return
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            for outcome in (future.result() for future in finished):
                store.add(outcome)
                done, spent = done + 1, spent + outcome.seconds
                progress = f"[{done}/{len(jobs)}, {spent / 60:.1f} CPU min]"
                print(progress, f"{outcome.key}, seed {outcome.seed}: {outcome.seconds:.1f} s", file=sys.stderr)
