"""What every learner must do, as one check that authors of subclasses can run."""

import pickle
import random
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from mftorch.experiments.run import resume, run
from mftorch.learners.base import Learner
from mftorch.learners.checkpoint import load
from mftorch.models.q_function import QFunction
from mftorch.tasks.sources import Rollout
from mftorch.tasks.task import Task

_ROUND = 30  # episodes
_CELLS, _GOAL, _LENGTH = 7, 3, 6
_LEFT, _RIGHT = 1, 2  # labels that are not indices


def check_learner(
    kind: Callable[..., Learner], q: QFunction | None = None, discrete: bool = False, **settings: Any
) -> None:
    """Train `kind(task, q=q, **settings)` on a tiny task, and raise an AssertionError that names any broken promise.

    A learner must spend exactly its budget, take legal actions only, leave the global random generators alone,
    answer for one observation as for a batch, find the best policy, repeat its result for a seed, log to a run
    folder, load again, and resume as if it had never stopped or been evaluated.

    The task has one continuous state column and an action mask or, with `discrete`, seven states and no mask.
    """
    options = {"epsilon": 0.5} | settings | {"round_episodes": _ROUND}
    probes = np.array([0, 1, 2, 4, 5, 6]) if discrete else np.r_[0.2:2.2:10j, 3.8:5.8:10j][:, None]
    plant, generators = _Corridor(discrete), _global_generators()

    learner = kind(_task(plant), q=q, seed=1, **options)
    halfway = learner.learn(episodes=_ROUND).q_values(probes)
    final = learner.learn(episodes=_ROUND).q_values(probes)
    spent = (plant.steps, learner.ledger.high_steps)
    _require(spent == (2 * _ROUND * _LENGTH,) * 2, "must take exactly the high-fidelity steps of its budget")
    _require(generators == _global_generators(), "must draw from the rng that it is given, and not a global one")
    _check_policy(learner, probes)

    with TemporaryDirectory() as temporary:
        folder, mask = Path(temporary), learner.task.action_mask
        again = kind(_task(_Corridor(discrete)), q=q, seed=1, **options)
        run(again, folder, _ROUND, eval_episodes=2, progress=False)
        _require(np.array_equal(again.q_values(probes), halfway), "must give the same values for the same seed")
        loaded = load(folder, q=q, action_mask=mask)
        _require(np.array_equal(loaded.q_values(probes), halfway), "must have the same values once it is loaded")
        resume(folder, _task(_Corridor(discrete)), 2 * _ROUND, progress=False, learner=kind, q=q)
        _require(
            np.array_equal(load(folder, q=q, action_mask=mask).q_values(probes), final),
            "must resume as if it had never stopped: put what outlives a round into state_dict and load_state_dict",
        )


def _check_policy(learner: Learner, probes: np.ndarray) -> None:
    values, actions = learner.q_values(probes), learner.predict(probes)
    _require(values.shape == (len(probes), len(learner.task.actions)), "must give a value for each action")
    _require(bool(np.isfinite(values[:, :2]).all()), "must give finite values to legal actions")
    alone = [learner.predict(probe) for probe in probes]
    _require(alone == actions.tolist(), "must choose for one observation as it does for a batch")
    right = np.mean(actions == np.where(probes.ravel() < _GOAL, _RIGHT, _LEFT))
    _require(
        right >= 0.8, f"must solve a corridor in {2 * _ROUND} episodes, but only {right:.0%} of its moves are right"
    )


def _require(kept: bool, promise: str) -> None:
    if not kept:
        raise AssertionError(f"A learner {promise}.")


def _global_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))  # noqa: NPY002


def _task(plant: "_Corridor") -> Task:
    low, source = (_Corridor(plant.discrete, slip=0.2) for _ in range(2))
    mask = None if plant.discrete else lambda _: [True, True, False]
    return Task(plant, low, [Rollout(source, steps=300, policy="random")], gamma=0.7, action_mask=mask)


class _Corridor(gym.Env):
    """Walk left or right to the goal, and stay near it. `slip` makes steps fail or fall short."""

    def __init__(self, discrete: bool, slip: float = 0.05):
        self.discrete, self.slip, self.steps = discrete, slip, 0
        self.action_space = gym.spaces.Discrete(2 if discrete else 3, start=_LEFT)
        self.observation_space = gym.spaces.Discrete(_CELLS) if discrete else gym.spaces.Box(0, _CELLS - 1, (1,), float)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        start = self.np_random.integers(_CELLS) if self.discrete else self.np_random.uniform(0, _CELLS - 1)
        self.place, self.time = np.ravel((options or {}).get("state", start)).item(), 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        _require(action in (_LEFT, _RIGHT), "must give no chance to an illegal action, whose value is minus infinity")
        noise = self.np_random.random()
        stride = noise >= self.slip if self.discrete else 1 - self.slip + 0.1 * noise
        self.place = min(max(self.place + (stride if action == _RIGHT else -stride), 0), _CELLS - 1)
        self.steps, self.time = self.steps + 1, self.time + 1
        return self._observation(), -abs(self.place - _GOAL), False, self.time == _LENGTH, {}

    def _observation(self) -> Any:
        return int(self.place) if self.discrete else np.array([self.place], float)
