"""The loop that every learner shares: collect, update, evaluate, log."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from mftorch.data.cache import NO_CACHE
from mftorch.data.samples import Samples
from mftorch.data.tables import read_transitions
from mftorch.data.transitions import Transitions
from mftorch.errors import InputError, MftorchWarning
from mftorch.learners.fitting import Fitting, Metrics
from mftorch.learners.policies import epsilon_greedy
from mftorch.models.devices import choose_device
from mftorch.models.network import Network, NetworkValues
from mftorch.models.q_function import ActionValues, QFunction
from mftorch.settings import LearnerSettings, checked
from mftorch.tasks.budget import Budget, Ledger
from mftorch.tasks.device_rollouts import scoring_episodes, takes_tensors
from mftorch.tasks.experience import Experience
from mftorch.tasks.system import Policy, System
from mftorch.tasks.task import Task

_LEAST_ROUND_STEPS = 40
_COLLECT, _UPDATE, _EVALUATE = range(3)


class Learner(Fitting, ABC):
    """Learns action values for `task`. `settings` are the fields of the class's `Settings`.

    A subclass implements `update`. Every random stream is derived from `seed` and a counter, so a learner
    that was saved and loaded continues exactly as it would have.
    """

    name: ClassVar[str]
    Settings: ClassVar[type[LearnerSettings]] = LearnerSettings
    starts_from_cheap_data: ClassVar[bool] = False  # otherwise the first round acts uniformly
    quick_rounds: ClassVar[bool] = False  # rounds are replayable and too short to journal or to save each

    def __init__(self, task: Task, q: QFunction | None = None, seed: int = 0, device: str = "cpu", **settings: Any):
        if not isinstance(task, Task):
            raise InputError(f"A learner takes a mftorch.Task, not {type(task).__name__}: use Task(high=...).")
        if not (q is None or isinstance(q, QFunction)):
            raise InputError(f"q must be a Q-function such as mftorch.Network(network=...), not {type(q).__name__}.")
        self.task, self.q = task, q or Network()
        self.seed, self.device = checked("seed", seed, int, 0), choose_device(device)
        self.settings = self.Settings.of(type(self).__name__, settings)
        self.q.check(task.layout)
        self.experience = Experience(len(task.layout), len(task.actions))
        self.experience.extend(task.target)
        self.ledger = Ledger()
        self.values: ActionValues | None = None
        self.hopes: ActionValues | None = None  # the values to collect by, where they are not the policy's own
        self.usable = np.ones(len(task.actions), bool)  # false for an action that no log holds
        self.cache = NO_CACHE  # a sweep's runs share source samples and source models through it
        self.conceal: Callable[[str], str] = str  # takes passwords out of the options that are written to files
        self.lacks_task = False  # it was loaded without the cheap data that it learned from
        self.set_aside: list[str] = []  # the cheap data that the latest fit left out, wholly or in part
        self.metrics: Metrics = {}  # of the latest round
        self.details: dict[str, np.ndarray] = {}  # arrays for the report's pictures
        self.history: list[dict[str, float]] = []  # the scalar metrics of every round

    @abstractmethod
    def update(self, rng: np.random.Generator) -> ActionValues:
        """Fit action values to everything held. Entries added to `self.metrics` are logged."""

    def prepare(self) -> None:
        """Do whatever can fail or help before an expensive step is spent. Called before each learn and fit."""

    def explore(self, values: Tensor) -> Tensor:
        """(N, A) the probabilities with which to act while collecting. Illegal actions have the value -inf."""
        return epsilon_greedy(values, self.settings.epsilon)

    def learn(
        self,
        episodes: int | None = None,
        steps: int | None = None,
        callback: Callable[[Self], object] | None = None,
        seconds: float | None = None,
    ) -> Self:
        """Spend this many more high-fidelity episodes, steps or seconds, whichever runs out first.

        `callback` is called with the learner after each round.
        """
        self.expensive("learn")
        ledger, budget = self.ledger, Budget.beyond(self.ledger, episodes, steps, seconds)
        self.prepare()
        cheap_first = self.has_cheap_data and (self.starts_from_cheap_data or budget.spent(ledger))
        # Steps that no fit has seen belong to a round that was interrupted, which goes on below.
        if ledger.high_steps == self._fitted("high_steps") and (self.unfitted or (self.values is None and cheap_first)):
            self._round({}, callback)
        while not budget.spent(ledger) or ledger.high_steps > self._fitted("high_steps"):
            self._round(self._collect(budget), callback)
        return self

    def play(self, budget: Budget) -> None:
        """Collect one episode with the current policy, or as much of one as the budget allows."""
        rng = np.random.default_rng([self.seed, _COLLECT, self.ledger.high_episodes])
        self.experience.play(self.expensive("learn"), self.acting, rng, budget, self.ledger)

    def acting(self, states: np.ndarray) -> np.ndarray:
        """(N, A) the probabilities of the policy that collects."""
        return self.explore(torch.from_numpy(self.legal_values(states, self.hopes or self.values))).numpy()

    def greedy(self) -> Policy:
        """The trained policy, on encoded states."""
        values, choices = self.trained(), np.eye(len(self.task.actions))
        return lambda states: choices.take(self.legal_values(states, values).argmax(1), 0)

    def fit(self) -> Self:
        """Train on what the learner holds, without touching the high-fidelity environment."""
        if self.lacks_task:
            raise InputError("A checkpoint holds no sources or simulators. To go on learning, use load(path, task).")
        self.prepare()
        if not len(self.target) and not self.has_cheap_data:
            raise InputError("There is nothing to fit. Call learn(), or hand over logs with observe().")
        self._round({}, None)
        return self

    def observe(self, transitions: Transitions | str | PathLike[str]) -> Self:
        """Add high-fidelity transitions that were gathered elsewhere."""
        given = read_transitions(transitions) if isinstance(transitions, str | PathLike) else transitions
        self.experience.extend(self.task.encode(given))
        return self

    def q_values(self, observations: Any) -> np.ndarray:
        """One column an action: (A,) for one observation, (N, A) for a batch. Illegal actions have -inf."""
        states, single = self.task.observations.encode(observations)
        values = self.legal_values(states, self.trained())
        return values[0] if single else values

    def predict(self, observations: Any) -> Any:
        """The greedy action, as the environment takes it, for one observation or for each of a batch."""
        best = self.q_values(observations).argmax(-1)
        return self.task.actions.values[best] if best.ndim else self.task.actions.decode(best)

    def evaluate(self, episodes: int) -> np.ndarray:
        """The greedy policy's score in each of `episodes` high-fidelity episodes, which never feed learning."""
        high, values = self.expensive("evaluate"), self.trained()
        episodes, rng = checked("episodes", episodes, int, 1), np.random.default_rng([self.seed, _EVALUATE])
        on_gpu = self.device.type == "cuda" and takes_tensors(high) and self.task.action_mask is None
        if on_gpu and isinstance(values, NetworkValues):
            played = scoring_episodes(high, values.of_tensor, episodes, rng, self.device)
            self.ledger.eval_steps += len(played)
        else:
            played = self.experience.test(high, self.greedy(), episodes, rng, self.ledger)
        return self.task.scores(played)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the policy, the expensive samples and the counters. `mftorch.load` reads them."""
        from mftorch.learners.checkpoint import save

        save(self, path)

    def written_options(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The learner's options and the Q-function's, as files hold them."""

        def written(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: written(item) for name, item in value.items()}
            if isinstance(value, list):
                return [written(item) for item in value]
            return self.conceal(value) if isinstance(value, str) else value

        built_in = next(kind for kind in type(self.settings).__mro__ if kind.__module__.startswith("mftorch."))
        given = asdict(self.settings)
        return written(given) | {item.name: given[item.name] for item in fields(built_in)}, written(self.q.options())

    def state_dict(self) -> dict[str, Any]:
        """What a subclass needs in order to continue, as tensors, NumPy arrays and plain values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave. Arrays come back as tensors."""

    def restore_values(self, state: dict[str, Any]) -> ActionValues:
        return self.q.restore(state, self.task.layout, self.device)

    @property
    def unfitted(self) -> bool:
        """Whether there are high-fidelity samples that no fit has seen."""
        return len(self.target) > self._fitted("target_samples")

    @property
    def target(self) -> Samples:
        """Every high-fidelity sample held."""
        return self.experience.samples

    @property
    def has_cheap_data(self) -> bool:
        return False

    def put_aside(self, names: Sequence[str], heard: np.ndarray) -> None:
        """Note and tell whose rewards and whose transitions are left out. `heard` is (J, 2), false for those."""
        before, self.set_aside = self.set_aside, []
        for name, (rewards, transitions) in zip(names, heard, strict=True):
            if not (rewards and transitions):
                self.set_aside.append(name)
                if name not in before:
                    what = "rewards" if transitions else "transitions" if rewards else "rewards and transitions"
                    message = f"The {what} of {name} do not match the real samples, and were set aside."
                    warnings.warn(message, MftorchWarning, 2)

    @property
    def horizon(self) -> int | None:
        return self.task.horizon if self.task.high is None else self.task.high.horizon

    def mark_usable(self, actions: np.ndarray) -> None:
        """With no environment to try them in, actions that are not among `actions` are never chosen."""
        if self.task.high is None:
            self.usable = np.bincount(actions, minlength=len(self.usable)) > 0
            if unseen := [self.task.actions.labels[index] for index in np.flatnonzero(~self.usable)]:
                message = f"No data holds the action {'; '.join(unseen)}, so the policy will never choose it."
                warnings.warn(message, MftorchWarning, 2)

    def _collect(self, budget: Budget) -> Metrics:
        """One round of episodes. Unless their number is set, a round adds half of the samples held."""
        ledger, size, first_step = self.ledger, self.settings.round_episodes, self._fitted("high_steps")
        wanted = Budget(steps=first_step + max(self._fitted("target_samples") / 2, _LEAST_ROUND_STEPS))
        wanted = wanted if size is None else Budget(episodes=self._fitted("high_episodes") + size)
        while not (budget.spent(ledger) or wanted.spent(ledger)):
            self.play(budget)
        new = self.target[first_step - ledger.high_steps :]
        count = new.last.sum()
        return {"rollout/ep_rew_mean": new.rewards.sum() / count, "rollout/ep_len_mean": len(new) / count}

    def _round(self, metrics: Metrics, callback: Callable[[Self], object] | None) -> None:
        self.metrics = metrics
        self.values = self.update(np.random.default_rng([self.seed, _UPDATE, len(self.history)]))
        counts = self.ledger.counts() | {"target_samples": len(self.target) or self.ledger.high_steps}
        self.metrics |= {f"budget/{name}": count for name, count in counts.items()}
        self.history.append({name: float(value) for name, value in self.metrics.items() if np.ndim(value) == 0})
        if callback is not None:
            callback(self)

    def _fitted(self, count: str) -> int:
        """A count of the ledger's, as it stood at the last fit."""
        return int(self.history[-1][f"budget/{count}"]) if self.history else 0

    def expensive(self, method: str) -> System:
        """The high-fidelity environment, which `method` cannot do without."""
        if self.task.high is None:
            raise InputError(f"{method}() needs a high-fidelity environment, and this task has none. Logs need fit().")
        return self.task.high

    def trained(self) -> ActionValues:
        if self.values is None:
            raise InputError("The learner has not been trained. Call learn() or fit() first.")
        return self.values
