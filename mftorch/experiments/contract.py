"""What every learner must do, as one check that authors of subclasses can run."""

import pickle
import random
import warnings
from collections.abc import Callable
from copy import copy
from inspect import getattr_static, isfunction
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from mftorch.errors import InputError, MftorchWarning
from mftorch.experiments.run import resume, run
from mftorch.learners.base import Learner
from mftorch.learners.checkpoint import load
from mftorch.models.q.network import Network
from mftorch.models.q.q_function import QFunction
from mftorch.tasks.budget import Budget
from mftorch.tasks.sources import Rollout
from mftorch.tasks.task import Task

_ROUND = 30  # episodes
_CELLS, _GOAL, _LENGTH = 7, 3, 6
_LEFT, _RIGHT = 1, 2  # labels that are not indices
_FINE, _CHANCE = -10.0, 0.2  # of a lottery, whose median is 0. Pessimism cannot turn its mean into that.
_HOOKS = "explore", "bootstrap", "targets", "weights", "controls", "alpha", "update", "loss"


def check_learner(
    kind: Callable[..., Learner],
    q: QFunction | None = None,
    discrete: bool = False,
    continuous: bool = False,
    **settings: Any,
) -> None:
    """Train `kind(task, q=q, **settings)` on a tiny task, and raise an AssertionError that names any broken promise.

    A learner must spend exactly its budget, take legal actions only, leave the global random generators alone,
    answer for one observation as for a batch, find the best policy, repeat its result for a seed, log to a run
    folder, load again, and resume as if it had never stopped or been evaluated. Overrides that only call their parents
    must change nothing, and the network's loss must decide the fit.

    The task has one continuous state column and an action mask or, with `discrete`, seven states and no mask. With
    `continuous`, its actions are numbers from -1 to 1.
    """
    if discrete and continuous:
        raise InputError("The task has either discrete states or continuous actions, so choose one of the two.")
    options = {"epsilon": 0.5} | settings | {"round_episodes": _ROUND}
    probes = np.array([0, 1, 2, 4, 5, 6]) if discrete else np.r_[0.2:2.2:10j, 3.8:5.8:10j][:, None]

    def task(lottery: bool = False) -> Task:
        high, low, source = (_Corridor(discrete, continuous, lottery, slip) for slip in (0.05, 0.2, 0.2))
        mask = None if discrete or continuous else lambda _: [True, True, False]
        sources = [Rollout(source, steps=300, policy="random")]
        return Task(high, low, sources, gamma=0.0 if lottery else 0.7, action_mask=mask)

    def made(lottery: bool = False) -> Learner:
        return kind(task(lottery), q=q, seed=1, **options)

    generators, learner = _global_generators(), made()
    halfway = _values(learner.learn(episodes=_ROUND), probes)
    final = _values(learner.learn(episodes=_ROUND), probes)
    spent = (learner.expensive("learn").env.get_wrapper_attr("steps"), learner.ledger.high_steps)
    _require(spent == (2 * _ROUND * _LENGTH,) * 2, "must take exactly the high-fidelity steps of its budget")
    _require(generators == _global_generators(), "must draw from the rng that it is given, and not a global one")
    _check_policy(learner, probes)

    with TemporaryDirectory() as temporary:
        folder, again = Path(temporary), made()
        again.q = _passing_through(copy(again.q))
        run(_passing_through(again), folder, _ROUND, eval_episodes=2, progress=False)
        if not np.array_equal(_values(again, probes), halfway):
            repeated = _values(made().learn(episodes=_ROUND), probes)
            _require(np.array_equal(repeated, halfway), "must give the same values for the same seed")
            _require(False, "must be changed neither by overrides that only call their parents nor by being logged")

        def saved() -> np.ndarray:
            return _values(load(folder, q=learner.q, action_mask=learner.task.action_mask), probes)

        _require(np.array_equal(saved(), halfway), "must have the same values once it is loaded")
        resume(folder, task(), 2 * _ROUND, progress=False, learner=kind, q=learner.q)
        _require(
            np.array_equal(saved(), final),
            "must resume as if it had never stopped: put what outlives a round into state_dict and load_state_dict",
        )
    # With targets or a loss of the user's, there is no telling what the values should be.
    if isinstance(learner.q, Network) and not learner.own_hooks("targets", "loss"):
        _check_loss(made(lottery=True), 0 * probes[:1] + _GOAL)


def _values(learner: Learner, probes: np.ndarray) -> np.ndarray:
    """(N, A) for listed actions. Continuous ones are valued at a full step to each side."""
    if not learner.task.actions.continuous:
        return learner.q_values(probes)
    return np.stack([learner.q_values(probes, np.full((len(probes), 1), side)) for side in (-1.0, 1.0)], 1)


def _check_policy(learner: Learner, probes: np.ndarray) -> None:
    values, actions, codec = _values(learner, probes), learner.predict(probes).ravel(), learner.task.actions
    _require(codec.continuous or values.shape == (len(probes), len(codec)), "must give a value for each action")
    _require(bool(np.isfinite(values[:, :2]).all()), "must give finite values to legal actions")
    alone = np.ravel([learner.predict(probe) for probe in probes])
    _require(np.allclose(alone, actions, 0, 1e-4), "must choose for one observation as it does for a batch")
    right = np.mean((actions > 0 if codec.continuous else actions == _RIGHT) == (probes.ravel() < _GOAL))
    _require(
        right >= 0.8, f"must solve a corridor in {2 * _ROUND} episodes, but only {right:.0%} of its moves are right"
    )


def _check_loss(learner: Learner, probes: np.ndarray) -> None:
    """Under the absolute error, a lottery's value must be nearer to its median than to its mean."""
    calls = []

    def absolute(_: Network, predictions: Tensor, targets: Tensor) -> Tensor:
        calls.append(len(predictions))
        return (predictions - targets).abs()

    learner.q = _subclassed(copy(learner.q), {"loss": absolute})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MftorchWarning)  # the cheap data of a lottery may well be set aside
        try:
            learner.prepare()
            for _ in range(_ROUND):
                learner.play(Budget(episodes=_ROUND))
            learner.fit()
        except InputError as error:
            if "your own loss" in str(error):  # refusing it is honest too
                return
            raise
    # A learner that never asks the network for its loss fits something else.
    value = np.median(_values(learner, probes)[:, :2]) if calls else 0.0
    _require(value > _FINE * _CHANCE / 2, f"must let the loss decide the fit, but the absolute error gave {value:.3g}")


def _passing_through[Part: (Learner, QFunction)](part: Part) -> Part:
    """The learner or Q-function, now with an override of each of its hooks that only calls the parent."""
    parent = type(part)

    def passing(name: str) -> Callable[..., Any]:
        return lambda *arguments, **named: getattr(parent, name)(*arguments, **named)

    return _subclassed(part, {name: passing(name) for name in _HOOKS if isfunction(getattr_static(parent, name, None))})


def _subclassed[Part: (Learner, QFunction)](part: Part, methods: dict[str, Callable[..., Any]]) -> Part:
    """A factory may have made `part`, so it is the object that gets a subclass, such as a user would write."""
    if methods:
        part.__class__ = type(type(part).__qualname__, (type(part),), methods | {"__module__": "__main__"})
    return part


def _require(kept: bool, promise: str) -> None:
    if not kept:
        raise AssertionError(f"A learner {promise}.")


def _global_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))  # noqa: NPY002


class _Corridor(gym.Env):
    """Walk left or right to the goal, and stay near it. `slip` makes steps fail or fall short.

    In a `lottery`, every episode stays at the goal, and each step may cost a fine.
    """

    def __init__(self, discrete: bool, continuous: bool, lottery: bool, slip: float):
        self.discrete, self.continuous, self.lottery, self.slip, self.steps = discrete, continuous, lottery, slip, 0
        listed = gym.spaces.Discrete(2 if discrete else 3, start=_LEFT)
        self.action_space = gym.spaces.Box(-1, 1, (1,), float) if continuous else listed
        self.observation_space = gym.spaces.Discrete(_CELLS) if discrete else gym.spaces.Box(0, _CELLS - 1, (1,), float)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        start = self.np_random.integers(_CELLS) if self.discrete else self.np_random.uniform(0, _CELLS - 1)
        start = _GOAL if self.lottery else start
        self.place, self.time = np.ravel((options or {}).get("state", start)).item(), 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        legal = abs(action[0]) <= 1 if self.continuous else action in (_LEFT, _RIGHT)
        _require(legal, "must give no chance to an illegal action, whose value is minus infinity")
        noise, push = self.np_random.random(), action[0] if self.continuous else 1 if action == _RIGHT else -1
        stride = noise >= self.slip if self.discrete else 1 - self.slip + 0.1 * noise
        self.place = min(max(self.place + push * stride * (not self.lottery), 0), _CELLS - 1)
        self.steps, self.time = self.steps + 1, self.time + 1
        reward = _FINE * (self.np_random.random() < _CHANCE) if self.lottery else -abs(self.place - _GOAL)
        return self._observation(), reward, False, self.time == _LENGTH, {}

    def _observation(self) -> Any:
        return int(self.place) if self.discrete else np.array([self.place], float)
