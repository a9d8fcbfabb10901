"""The loop that every learner shares: collect, update, evaluate, log."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from mftorch.data.cache import NO_CACHE
from mftorch.data.layout import Layout
from mftorch.data.samples import Samples
from mftorch.data.tables import read_transitions
from mftorch.data.transitions import Transitions
from mftorch.errors import InputError, MftorchWarning, NumericalError
from mftorch.estimators.returns import iterations_for
from mftorch.learners.bellman import BOLD, CAUTIOUS, PREFERRED, WARY, Bellman, greedy_targets
from mftorch.learners.iteration import Iteration, thinned
from mftorch.learners.policies import epsilon_greedy
from mftorch.learners.rehearsal import Trial
from mftorch.models.devices import choose_device
from mftorch.models.network import Network, NetworkValues
from mftorch.models.q_function import ActionValues, Design, QFunction
from mftorch.settings import LearnerSettings, checked
from mftorch.tasks.budget import Budget, Ledger
from mftorch.tasks.device_rollouts import scoring_episodes, takes_tensors
from mftorch.tasks.experience import Experience
from mftorch.tasks.system import Policy, System
from mftorch.tasks.task import Task

Metrics = dict[str, float | np.ndarray]  # an array is shown as a histogram

REFINING_ITERATIONS = 60  # for a fit that starts from an earlier one
_ROUGH_ROWS, _ROUGH_ITERATIONS = 8000, 100
_LEAST_ROUND_STEPS = 40
_COLLECT, _UPDATE, _EVALUATE = range(3)


class Learner(ABC):
    """Learns action values for `task`. `settings` are the fields of the class's `Settings`.

    A subclass implements `update`. Every random stream is derived from `seed` and a counter, so a learner
    that was saved and loaded continues exactly as it would have.
    """

    name: ClassVar[str]
    Settings: ClassVar[type[LearnerSettings]] = LearnerSettings
    starts_from_cheap_data: ClassVar[bool] = False  # otherwise the first round acts uniformly
    quick_rounds: ClassVar[bool] = False  # rounds are replayable and too short to journal or to save each
    settings: Any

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
        self.usable = np.ones(len(task.actions), bool)  # false for an action that no log holds
        self.cache = NO_CACHE  # a sweep's runs share source samples and source models through it
        self.lacks_task = False  # it was loaded without the cheap data that it learned from
        self.set_aside: list[str] = []  # the cheap data that the latest fit left out, wholly or in part
        self.style = CAUTIOUS  # of the latest fitted Q-iteration
        self.metrics: Metrics = {}  # of the latest round
        self.details: dict[str, np.ndarray] = {}  # arrays for the report's pictures
        self.history: list[dict[str, float]] = []  # the scalar metrics of every round

    @abstractmethod
    def update(self, rng: np.random.Generator) -> ActionValues:
        """Fit action values to everything held. Entries added to `self.metrics` are logged."""

    def prepare(self) -> None:  # noqa: B027
        """Do whatever can fail or help before an expensive step is spent. Called before each learn and fit."""

    def explore(self, values: Tensor) -> Tensor:
        """(N, A) the probabilities with which to act while collecting. Illegal actions have the value -inf."""
        return epsilon_greedy(values, self.settings.epsilon)

    def targets(self, rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
        """(N,) one-step targets. `discounts` is 0 at terminal steps; `next_values` is (N, A)."""
        return greedy_targets(rewards, discounts, next_values)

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
        return self.explore(torch.from_numpy(self.legal_values(states, self.values))).numpy()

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

    def state_dict(self) -> dict[str, Any]:
        """What a subclass needs in order to continue, as tensors, NumPy arrays and plain values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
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

    def allowed(self, states: np.ndarray) -> np.ndarray:
        return self.task.allowed(states) & self.usable

    def legal_values(self, states: np.ndarray, values: ActionValues | None) -> np.ndarray:
        """(N, A) the `values` of the states, or zeros, with minus infinity for illegal actions."""
        if values is not None and self.task.action_mask is None and all(self.usable.tolist()):
            return values(states)
        allowed = self.allowed(states)
        if not (possible := allowed.any(1)).all():
            stuck = self.task.observations.decode(states[possible.argmin()])
            raise InputError(f"action_mask leaves no action that there is data for at the observation {stuck}.")
        return np.where(allowed, 0.0 if values is None else values(states), -np.inf)

    def modelled_values(self, states: np.ndarray, values: ActionValues) -> np.ndarray:
        """`legal_values` at states that a model made up. Where none is legal, the model has missed an ending."""
        allowed = self.allowed(states)
        return np.where(allowed | ~allowed.any(1, keepdims=True), values(states), -np.inf)

    def design(
        self, samples: Samples, weights: np.ndarray, rng: np.random.Generator, layout: Layout | None = None
    ) -> Design:
        """The regression on `samples` that asks for the values of their next states."""
        iterations = self.settings.iterations or iterations_for(self.task.gamma, len(samples))
        rows = (samples.states, samples.actions, weights, samples.next_states)
        return Design(layout or self.task.layout, len(self.task.actions), *rows, iterations, rng, self.device)

    def tensors(self, samples: Samples) -> tuple[Tensor, Tensor]:
        """The (N,) rewards and discounts. Only a true ending stops the discounted sum; a time limit does not."""
        discounts = self.task.gamma * (1 - samples.terminated)
        return torch.tensor(samples.rewards, device=self.device), torch.tensor(discounts, device=self.device)

    def fitted_q_iteration(
        self,
        samples: Samples,
        weights: np.ndarray,
        rng: np.random.Generator,
        layout: Layout | None = None,
        trial: Trial | None = None,
        rough: bool = False,
    ) -> ActionValues:
        """Weighted fitted Q-iteration. `layout` is that of the samples, where it is not the task's.

        The fit is cautious, unless a `trial` can choose among the styles.
        """
        if not np.isfinite(weights).all() or not (weights > 0).any():
            raise NumericalError("The samples' weights must be finite, and at least one must be positive.")
        if len(samples) > 2 * self.q.warm_up_rows and not rough:
            like = self.fitted_q_iteration(*thinned(samples, weights, self.q.warm_up_rows, rng), rng, layout, trial)
            if len(samples) > self.q.most_rows:
                samples, weights = thinned(samples, weights, self.q.most_rows, rng)
            problem = self.problem(samples, weights, rng, layout, like)
            values, self.metrics["train/loss"] = problem.solve(self.style, REFINING_ITERATIONS)
            return values
        problem, trial = self.problem(samples, weights, rng, layout, rough=rough), trial if self.q.has_styles else None
        first = BOLD if rough or trial else CAUTIOUS
        fits = {first: problem.solve(first)}
        if trial:
            # Where endings are failures, values are flat wherever all is well, and greed alone keeps no margin.
            for style in [WARY, CAUTIOUS] if problem.endings_are_failures() else [CAUTIOUS]:
                fits[style] = problem.solve(style, REFINING_ITERATIONS)
        styles = [style for style in PREFERRED if style in fits]
        policies = [fits[style][0] for style in styles]
        legal = [
            values if self._foreign(layout) else partial(self.modelled_values, values=values) for values in policies
        ]
        self.style = styles[trial.winner(legal, rng) if trial else 0]
        values, self.metrics["train/loss"] = fits[self.style]
        self.metrics |= {"train/cautious": float(self.style.cautious), "train/slip": self.style.slip}
        return values

    def rough_fit(
        self, samples: Samples, weights: np.ndarray, rng: np.random.Generator, layout: Layout | None = None
    ) -> ActionValues:
        """Values that are good enough to show where a policy will go."""
        return self.fitted_q_iteration(*thinned(samples, weights, _ROUGH_ROWS, rng), rng, layout, None, True)

    def problem(
        self,
        samples: Samples,
        weights: np.ndarray,
        rng: np.random.Generator,
        layout: Layout | None = None,
        like: ActionValues | None = None,
        rough: bool = False,
    ) -> Bellman:
        """The Bellman equation on these samples. With `like`, it keeps that fit's features and starts from it."""
        samples, weights = samples[weights > 0], weights[weights > 0]
        design = self.design(samples, weights, rng, layout)
        if rough:
            design = replace(design, rough=True, iterations=min(design.iterations, _ROUGH_ITERATIONS))
        start = np.zeros((len(samples), design.action_count)) if like is None else like(samples.next_states)
        allowed = np.isfinite(start) if self._foreign(layout) else self.allowed(design.queries)
        return Bellman(
            Iteration(self.q, design, start, allowed, like), self.targets, *self.tensors(samples), self.task.gamma
        )

    def _foreign(self, layout: Layout | None) -> bool:
        return layout is not None and layout is not self.task.layout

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
