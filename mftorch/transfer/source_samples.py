"""Source samples from an environment, rolled out as the user asked."""

from collections.abc import Collection
from copy import copy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch

from mftorch.data.cache import Arrays
from mftorch.data.samples import Samples
from mftorch.models.q.network import Network
from mftorch.settings import FQISettings
from mftorch.solvers.bellman import greedy_targets, latest_values
from mftorch.solvers.fitted import FittedQ
from mftorch.solvers.progress import Progress
from mftorch.solvers.solver import Owner
from mftorch.solvers.td3 import TD3
from mftorch.tasks.budget import Ledger
from mftorch.tasks.domain import Domain
from mftorch.tasks.simulator import Simulator
from mftorch.tasks.sources import Rollout
from mftorch.tasks.system import Policy
from mftorch.tasks.task import Task
from mftorch.transfer.low_fidelity import LowFidelity

_TRAINING_STEPS = 12_000


def sources_of(task: Task) -> dict[str, Any]:
    """The task's sources or, if it has none, its simulators."""
    simulators = enumerate(task.simulators, 1)
    return task.sources or {f"simulator_{n}": (Rollout(low.env, seed=n, whole=True), low) for n, low in simulators}


def source_samples(learner: Owner, domain: Domain, skipped: Collection[str] = ()) -> tuple[dict[str, Samples], int]:
    """The samples of every source but the `skipped` ones, and the steps that it took to get them."""
    samples, spent = {}, 0

    def compute(rollout: Rollout, source: Simulator) -> Arrays:
        rolled, steps = roll_out(rollout, source, learner, domain)
        return rolled.arrays() | {"steps": np.array(steps)}

    for name, source in sources_of(learner.task).items():
        if name not in skipped:
            if not isinstance(source, Samples):
                arrays = learner.cache.get(partial(compute, *source), "rollout", name)
                spent, source = spent + int(arrays.pop("steps")), Samples(**arrays)
            samples[name] = learner.task.paid(source)
    return in_own_order(samples), spent


def in_own_order(samples: dict[str, Samples]) -> dict[str, Samples]:
    """An order of our own makes the result independent of the order in which the sources were listed."""
    return dict(sorted(samples.items(), key=lambda item: (item[1].rewards.sum(), item[1].next_states.sum())))


def roll_out(rollout: Rollout, source: Simulator, learner: Owner, domain: Domain) -> tuple[Samples, int]:
    """The source's samples, and the steps that it took to get them. They depend on no option of the learner's."""
    rng, owner, domain = np.random.default_rng(rollout.seed), _neutral(learner, rollout.seed), copy(domain)
    low, codec = LowFidelity(owner, domain, source, f"rollout {rollout.seed}"), domain.actions
    domain.usable, domain.deadline = np.ones_like(domain.usable), None

    def cover(steps: int) -> FittedQ | TD3:
        domain.deadline = low.probe.deadline
        if not codec.continuous or (low.probe.settable and rollout.policy == "explore"):
            low.start(fitted := FittedQ(owner, domain, 2 * steps), rng)
            return fitted
        solver = TD3(owner, domain, steps)
        low.start(solver, rng)
        solver.improve(low.problem(solver, low.cover), rng)
        low.cover = Samples.join([low.cover, solver.last_replay])
        return solver

    policy: Policy = domain.uniform
    if rollout.policy == "explore":
        cover(rollout.steps)
        return replace(low.cover, behaviour=None), owner.ledger.low_steps
    if rollout.policy == "learned":
        solver = cover(_TRAINING_STEPS)
        learned = solver.policy or cast(FittedQ, solver).iterate(low.cover, np.ones(len(low.cover)), rng)
        policy = lambda states: codec.certain(domain.greedy(states, learned))  # noqa: E731
    samples = (
        source.episodes(policy, rollout.episodes, rng)
        if rollout.episodes
        else _play(source, policy, rollout.steps, rng)
    )
    return samples, owner.ledger.low_steps + len(samples)


def _play(source: Simulator, policy: Policy, steps: int, rng: np.random.Generator) -> Samples:
    """Whole episodes, until they hold `steps` steps."""
    parts: list[Samples] = []
    length = source.horizon or steps
    while (left := steps - sum(map(len, parts))) > 0:
        parts.append(source.episodes(policy, max(1, int(left / length)), rng))
        length = max(len(part) / part.last.sum() for part in parts)
    return Samples.join(parts)


def _neutral(learner: Owner, seed: int) -> Any:
    """Stands in for the learner, with the default options and counters of its own."""
    progress = Progress()
    progress.shown, progress.tape = False, learner.progress.tape
    defaults = {"q": Network(), "settings": FQISettings(), "device": torch.device("cpu")}
    hooks = {"targets": greedy_targets, "bootstrap": latest_values, "own_hooks": lambda *_: []}
    counters = {"ledger": Ledger(), "metrics": {}, "history": [], "experience": (), "progress": progress}
    return SimpleNamespace(task=learner.task, seed=seed, **defaults, **hooks, **counters)
