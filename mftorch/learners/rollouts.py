"""Source samples from an environment."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from mftorch.data.cache import Arrays, Cache
from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.learners.fqi import FQI
from mftorch.learners.policies import epsilon_greedy, loosely_greedy
from mftorch.models.q_function import ActionValues
from mftorch.tasks.exploration import explore
from mftorch.tasks.simulator import Simulator
from mftorch.tasks.sources import Rollout
from mftorch.tasks.system import Policy
from mftorch.tasks.task import Task

_TRAINING_STEPS, _STAGES = 12_000, 4


def sources_of(task: Task) -> dict[str, Any]:
    """The task's sources or, if it has none, its simulators, where those share its states."""
    simulators = enumerate(task.simulators if task.state_map is None else [], 1)
    return task.sources or {f"simulator_{n}": (Rollout(low.env, seed=n), low) for n, low in simulators}


def source_samples(task: Task, cache: Cache) -> tuple[dict[str, Samples], int]:
    """Every source's samples, and the steps that it took to get them."""
    samples, spent = {}, 0
    for name, source in sources_of(task).items():
        if not isinstance(source, Samples):
            source, steps = shared_roll_out(name, source[0], source[1], task, cache)
            spent += steps
        samples[name] = source
    # An order of our own makes the result independent of the order in which the sources were listed.
    return dict(sorted(samples.items(), key=lambda item: (item[1].rewards.sum(), item[1].next_states.sum()))), spent


def shared_roll_out(name: str, rollout: Rollout, source: Simulator, task: Task, cache: Cache) -> tuple[Samples, int]:
    def compute() -> Arrays:
        samples, steps = roll_out(rollout, source, task)
        return samples.arrays() | {"steps": np.array(steps)}

    arrays = cache.get(compute, "rollout", name)
    steps = int(arrays.pop("steps"))
    return Samples(**arrays), steps


def roll_out(rollout: Rollout, source: Simulator, task: Task) -> tuple[Samples, int]:
    """The source's samples, and the steps that it took to get them."""
    own = task.without_cheap_data()
    own.high, own.target = source, task.target[:0]
    rng, learner = np.random.default_rng(rollout.seed), FQI(own)

    def greedy(values: ActionValues | None) -> Policy:
        return lambda states: epsilon_greedy(torch.from_numpy(learner.legal_values(states, values)), 0).numpy()

    def play(policy: Policy, steps: int) -> Samples:
        parts: list[Samples] = []
        length = source.horizon or steps
        while (left := steps - sum(map(len, parts))) > 0:
            parts.append(source.episodes(policy, max(1, int(left / length)), rng))
            length = max(len(part) / part.last.sum() for part in parts)
        return Samples.join(parts)

    def practise(steps: int) -> Samples:
        """Random steps seldom reach what matters, so each share follows what those before it taught."""
        share = -(-steps // _STAGES)
        learner.experience.extend(play(greedy(None), share))
        while (left := steps - len(learner.target)) > 0:
            learner.values = learner.update(rng)
            policy = loosely_greedy(partial(learner.legal_values, values=learner.values))
            learner.experience.extend(play(policy, min(left, share)))
        return replace(learner.target, behaviour=None)

    def cover(steps: int) -> tuple[Samples, int]:
        try:
            spent = source.check(greedy(None))
        except InputError:
            return practise(steps), 0
        return explore(source, greedy(None), steps, rng), spent

    policy, spent = greedy(None), 0
    if rollout.policy == "explore":
        samples, spent = cover(rollout.steps)
        return samples, spent + len(samples)
    if rollout.policy == "learned":
        training, spent = cover(_TRAINING_STEPS)
        policy = greedy(learner.fitted_q_iteration(training, np.ones(len(training)), rng))
        spent += len(training)
    samples = source.episodes(policy, rollout.episodes, rng) if rollout.episodes else play(policy, rollout.steps)
    return samples, spent + len(samples)
