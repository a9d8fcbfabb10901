"""The loop that every learner shares: collect, update, evaluate, log."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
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
from mftorch.learners.agent import Agent
from mftorch.learners.guarding import guard_logs
from mftorch.learners.hooks import is_own
from mftorch.models.devices import choose_device
from mftorch.models.gps.prior import KernelOption, MeanOption, Prior
from mftorch.models.q.network import Auto, NetworkValues
from mftorch.models.q.q_function import ActionValues, QFunction
from mftorch.models.q.q_network import QNetwork
from mftorch.settings import LearnerSettings, checked
from mftorch.solvers.bellman import greedy_targets, latest_values
from mftorch.solvers.fitted import FittedQ
from mftorch.solvers.loop_policy import LoopPolicy
from mftorch.solvers.operating import Operating
from mftorch.solvers.policies import epsilon_greedy
from mftorch.solvers.progress import Progress
from mftorch.solvers.restoring import restore_task_policy
from mftorch.solvers.solver import Metrics, Trained
from mftorch.tasks.budget import Budget, Ledger
from mftorch.tasks.continuous import ContinuousActions
from mftorch.tasks.device_rollouts import scoring_episodes, takes_tensors
from mftorch.tasks.domain import Domain, Values
from mftorch.tasks.experience import Experience, episode_stream
from mftorch.tasks.system import Policy, System
from mftorch.tasks.task import Task
from mftorch.transfer.estimates import Estimate, of_round

_LEAST_ROUND_STEPS = 40
_UPDATE, _EVALUATE = 1, 2  # random streams
_BLIND_NOISE = 3  # with no cheap data to go by, continuous actions get this many times the noise


class Learner(ABC):
    """Learns action values for `task`. `settings` are the fields of the class's `Settings`.

    A subclass implements `update`. Every random stream is derived from `seed` and a counter, so a learner
    that was saved and loaded continues exactly as it would have.
    """

    name: ClassVar[str]
    Settings: ClassVar[type[LearnerSettings]] = LearnerSettings
    settings: LearnerSettings  # a class with Settings of its own says so here too
    starts_from_cheap_data: ClassVar[bool] = False  # otherwise the first round acts uniformly
    takes_continuous_actions: ClassVar[bool] = False
    takes_loops: ClassVar[bool] = False  # a controller, limits or a history
    takes_prior: ClassVar[bool] = False  # `covar_module` and `mean_module`, for its Gaussian processes
    quick_rounds: ClassVar[bool] = False  # rounds are replayable and too short to journal or to save each

    def __init__(
        self,
        task: Task,
        q: QFunction | None = None,
        seed: int = 0,
        device: str = "cpu",
        *,
        covar_module: KernelOption = None,
        mean_module: MeanOption = None,
        **settings: Any,
    ):
        if not isinstance(task, Task):
            raise InputError(f"A learner takes a mftorch.Task, not {type(task).__name__}: use Task(high=...).")
        if not (q is None or isinstance(q, QFunction)):
            raise InputError(f"q must be a Q-function such as mftorch.Network(network=...), not {type(q).__name__}.")
        self.task, self.q = task, q or Auto()
        self.seed, self.device = checked("seed", seed, int, 0), choose_device(device)
        self.settings = self.Settings.of(type(self).__name__, settings)
        if (
            task.actions.continuous
            and not self.takes_continuous_actions
            and type(self).__module__.startswith("mftorch.")
        ):
            raise InputError(
                f"{type(self).__name__} needs a list of actions, and these are continuous. Give action_levels."
            )
        if task.loop is not None and not self.takes_loops:
            raise InputError(
                f"{type(self).__name__} cannot heed controller, safe, history or max_action_change. Use IWFQI, MFMC, "
                "FQI or MC, or a subclass of one."
            )
        self.prior = Prior(covar_module, mean_module)
        if self.prior.own and not self.takes_prior:
            raise InputError(f"{type(self).__name__} takes no {self.prior.own[0]}. IWFQI, MFMC and FQI do.")
        self.q.check(task.layout)
        self.domain, self.progress = Domain(task), Progress()
        self.experience = Experience(len(task.layout), task.actions)
        self.experience.extend(task.target)
        self.ledger = Ledger()
        self.values: Trained | LoopPolicy | None = None  # the policy
        self.behaviour_policy: Trained | LoopPolicy | None = None  # to collect by; None is the policy itself
        self.cache = NO_CACHE  # a sweep's runs share source samples and source models through it
        self.conceal: Callable[[str], str] = str  # takes passwords out of the options that are written to files
        self.lacks_task = False  # it was loaded without the cheap data that it learned from
        self.set_aside: list[str] = []  # the cheap data that the latest fit left out, wholly or in part
        self.history_advice = 0  # a length for the task's history, where the cheap data calls for a longer one
        self.metrics: Metrics = {}  # of the latest round
        self.details: dict[str, np.ndarray] = {}  # arrays for the report's pictures
        self.history: list[dict[str, float]] = []  # the scalar metrics of every round

    @abstractmethod
    def update(self, rng: np.random.Generator) -> Trained | LoopPolicy:
        """Fit action values to everything held. Entries added to `self.metrics` are logged."""

    def prepare(self) -> None:
        """Do whatever can fail or help before an expensive step is spent. Called before each learn and fit."""

    def explore(self, values: Tensor) -> Tensor:
        """(N, A) the probabilities with which to act while collecting. Illegal actions have the value -inf.

        With continuous actions, `values` holds the (N, K) greedy actions instead. The result is then (N, 2 K): the
        means and the standard deviations of the actions to take.
        """
        if not isinstance(actions := self.task.actions, ContinuousActions):
            return epsilon_greedy(values, self.settings.epsilon)
        noise = self.settings.epsilon * (1 if self.has_cheap_data else _BLIND_NOISE)
        return torch.from_numpy(actions.around(values.numpy(), noise))

    def targets(self, rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
        """(N,) one-step targets. `discounts` is 0 at terminal steps. `next_values` is (N, A) or, with continuous
        actions, (N, 1) for the actor's own."""
        return greedy_targets(rewards, discounts, next_values)

    def bootstrap(self, values: Tensor, previous: Tensor) -> Tensor:
        """The `next_values` that `targets` is given, from the (N, A) latest `values` of the next states and an earlier
        estimate of them. The result may have any number of columns."""
        return latest_values(values, previous)

    def own_hooks(self, *hooks: str) -> list[str]:
        """Those of these hooks that do anything other than the built-in ones."""
        return [hook for hook in hooks if is_own(self, hook)]

    def fitted_q_iteration(self, samples: Samples, weights: np.ndarray, rng: np.random.Generator) -> ActionValues:
        """Weighted fitted Q-iteration on these samples alone, for an `update` of your own."""
        return FittedQ(self, self.domain, 0).iterate(samples, weights, rng)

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
        cheap_first |= self.task.loop is not None or bool(self.history)
        # Steps that no fit has seen belong to a round that was interrupted, which goes on below.
        if ledger.high_steps == self._fitted("high_steps") and (self.unfitted or (self.values is None and cheap_first)):
            self._round({}, callback)
        while not budget.spent(ledger) or ledger.high_steps > self._fitted("high_steps"):
            metrics = self._collect(budget)
            if not (len(self.target) or self.has_cheap_data or self.quick_rounds):
                break  # the whole budget went on steps that failed
            self._round(metrics, callback)
        return self

    def play(self, budget: Budget) -> None:
        """Collect one episode with the current policy, or as much of one as the budget allows."""
        rng = episode_stream(self.seed, self.ledger.high_episodes, self.ledger.failures)
        self.experience.play(self.expensive("learn"), self.collector(), rng, budget, self.ledger)

    def collector(self, real: bool = True) -> Policy:
        """The policy that collects an episode, of the real system or of a simulator."""
        return self.acting

    def acting(self, states: np.ndarray) -> np.ndarray:
        """The behaviour of the policy that collects."""
        return self.behaviour(states, self.collecting(), self.domain)

    def behaviour(self, states: np.ndarray, policy: Values | None, domain: Domain) -> np.ndarray:
        """How `explore` acts around a policy on the domain's states."""
        if not domain.actions.continuous:
            return self.explore(torch.from_numpy(domain.legal_values(states, policy))).numpy()
        if policy is None:
            return domain.uniform(states)
        behaviour = self.explore(torch.from_numpy(greedy := policy(states))).numpy()
        if behaviour.shape != (len(states), 2 * greedy.shape[1]):
            raise InputError("With continuous actions, explore must return (N, 2 K) means and standard deviations.")
        return behaviour

    def collecting(self) -> Values | None:
        """The action values, or the actor, to collect by."""
        return self.behaviour_policy or self.values

    def greedy(self) -> Policy:
        """The trained policy, on encoded states."""
        if isinstance(policy := self.trained(), LoopPolicy):
            return Operating(policy)
        return lambda states: self.task.actions.certain(self.best_actions(states))

    def best_actions(self, states: np.ndarray, legal: np.ndarray | None = None) -> np.ndarray:
        """The greedy actions, encoded. `legal` (N, A) replaces the masks that the environment has reported."""
        policy = self.trained()
        if isinstance(policy, LoopPolicy):
            return policy.act(policy.views(states), legal if legal is None else self.task.allowed(states, legal))
        if self.task.actions.continuous:
            return self.domain.guard.vetted(states, policy(states)) if self.domain.guard else policy(states)
        return self.domain.legal_values(states, getattr(policy, "ranking", policy), legal).argmax(1)

    def fit(self) -> Self:
        """Train on what the learner holds, without touching the high-fidelity environment."""
        if self.lacks_task:
            raise InputError("A checkpoint holds no sources or simulators. To go on learning, use load(path, task).")
        self.prepare()
        if not (len(self.target) or self.has_cheap_data or self.task.controller):
            raise InputError("There is nothing to fit. Call learn(), or hand over logs with observe().")
        self._round({}, None)
        return self

    def observe(self, transitions: Transitions | str | PathLike[str]) -> Self:
        """Add high-fidelity transitions that were gathered elsewhere."""
        given = read_transitions(transitions) if isinstance(transitions, str | PathLike) else transitions
        self.experience.extend(self.task.encode(given))
        return self

    def q_values(self, observations: Any, actions: Any = None) -> np.ndarray:
        """The value of each of the `actions`, which are the environment's own: one for each observation, or several
        for a single observation.

        Listed actions may be left out. There is then one column an action: (A,) for one observation, (N, A) for a
        batch. Illegal actions have -inf.
        """
        (states, single), codec, policy = self.task.observations.encode(observations), self.task.actions, self.trained()
        if actions is None:
            if codec.continuous:
                raise InputError(
                    "The actions are continuous, so name those to be valued: q_values(observations, actions)."
                )
            values = self.domain.legal_values(states, policy)
            return values[0] if single else values
        alone = single and np.size(actions) == codec.size
        taken = codec.encode([actions] if alone else actions)
        states = states.repeat(len(taken), 0) if single else states
        if len(taken) != len(states):
            raise InputError(f"There are {len(states)} observations but {len(taken)} actions.")
        values = (
            policy.values(states, taken)
            if codec.continuous and not isinstance(policy, ActionValues)
            else self.domain.legal_values(states, policy)[range(len(taken)), taken]
        )
        return values[0] if alone else values

    def predict(self, observations: Any, action_mask: Any = None) -> Any:
        """The greedy action, as the environment takes it, for one observation or for each of a batch.

        `action_mask` is the environment's `info["action_mask"]`. Without it, the masks seen while learning hold.
        """
        (states, single), codec = self.task.observations.encode(observations), self.task.actions
        best = self.best_actions(
            states, None if action_mask is None else self.task.given_masks(action_mask, len(states))
        )
        return codec.decode(best[0]) if single else codec.decode_all(best)

    def agent(self, explore: bool = False, seed: int | None = None) -> Agent:
        """The policy as a controller that keeps its history: call `reset()`, and then it with each observation.

        With `explore`, it acts as the learner does while collecting: with noise from `seed`, and heeding `safe`.
        """
        return Agent(self, explore, seed)

    def evaluate(self, episodes: int) -> np.ndarray:
        """The greedy policy's score in each of `episodes` high-fidelity episodes, which never feed learning."""
        high, values = self.expensive("evaluate"), self.trained()
        episodes, rng = checked("episodes", episodes, int, 1), np.random.default_rng([self.seed, _EVALUATE])
        on_gpu = self.device.type == "cuda" and takes_tensors(high) and not self.domain.restricted
        if on_gpu and isinstance(values, NetworkValues | QNetwork):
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

    def restore_values(self, state: dict[str, Any]) -> Trained | LoopPolicy:
        return restore_task_policy(state, self.task, self.q, self.device)

    def notice_deadline(self) -> None:
        """Look for a column that tells when episodes are cut."""

    def fitting(self) -> AbstractContextManager[None]:
        """The context of each update."""
        return nullcontext()

    def low_policy(self) -> tuple[Trained, Domain] | None:
        """Behind a state map: a policy for the simulator's own states, and their domain."""
        return None

    def chosen(self) -> dict[str, Any]:
        """The options with which a run makes the same choices again, whatever the timing."""
        return {}

    @property
    def unfitted(self) -> bool:
        """Whether there are high-fidelity samples that no fit has seen."""
        return len(self.target) > self._fitted("target_samples")

    @property
    def target(self) -> Samples:
        """Every high-fidelity sample held or, during an update, those since the last of the `changes`."""
        return self.experience.visible

    @property
    def changes(self) -> list[int]:
        """For each change of the real system that was found, the number of samples before it."""
        return list(self.experience.changes)

    @property
    def collected(self) -> Samples:
        """The steps that the learner has played since the last fit."""
        played = self.ledger.high_steps - self._fitted("high_steps")
        return self.experience.samples[max(self._fitted("target_samples"), len(self.experience) - played) :]

    @property
    def parameters(self) -> dict[str, Estimate]:
        """The latest estimate of each of the task's `parameters`. It is empty until real steps have been fitted."""
        return of_round(self.history[-1]) if self.history else {}

    @property
    def has_cheap_data(self) -> bool:
        return False

    def put_aside(self, names: Sequence[str], kept: np.ndarray) -> None:
        """Note and tell whose rewards and whose transitions are left out. The (J, 2) mask `kept` is false for those."""
        before, self.set_aside = self.set_aside, []
        for name, (rewards, transitions) in zip(names, kept, strict=True):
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
        if self.task.high is None and not self.task.actions.continuous:
            self.domain.usable = np.bincount(actions, minlength=len(self.task.actions)) > 0
            unseen = [self.task.actions.labels[index] for index in np.flatnonzero(~self.domain.usable)]
            if unseen and self.task.controller is None:
                message = f"No data holds the action {'; '.join(unseen)}, so the policy will never choose it."
                warnings.warn(message, MftorchWarning, 2)

    def _collect(self, budget: Budget) -> Metrics:
        """One round of episodes. Unless their number is set, a round adds half of the samples held."""
        ledger, size, first_step = self.ledger, self.settings.round_episodes, self._fitted("high_steps")
        wanted = Budget(steps=first_step + max(self._fitted("target_samples") / 2, _LEAST_ROUND_STEPS))
        wanted = wanted if size is None else Budget(episodes=self._fitted("high_episodes") + size)
        while not (budget.spent(ledger) or wanted.spent(ledger)):
            self.play(budget)
        new = self.collected
        count = new.last.sum()
        return (
            {"rollout/ep_rew_mean": new.rewards.sum() / count, "rollout/ep_len_mean": len(new) / count} if count else {}
        )

    def _round(self, metrics: Metrics, callback: Callable[[Self], object] | None) -> None:
        self.metrics = metrics
        if self.task.reward is not None:
            self.task.reward.check(self.target)
        with torch.inference_mode(False):
            self.notice_deadline()
            with self.fitting():
                self.values = self.update(np.random.default_rng([self.seed, _UPDATE, len(self.history)]))
            guard_logs(self)
        if self.task.loop is not None and not isinstance(self.values, LoopPolicy):
            self.values = None
            raise InputError(
                "With controller, safe, history or max_action_change, update must return its parent's policy."
            )
        counts = self.ledger.counts() | {
            "target_samples": len(self.target) or self.ledger.high_steps * self.quick_rounds
        }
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

    def trained(self) -> Trained | LoopPolicy:
        if self.values is None:
            raise InputError("The learner has not been trained. Call learn() or fit() first.")
        return self.values
