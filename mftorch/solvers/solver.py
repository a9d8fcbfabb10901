"""What a solver is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from mftorch.data.cache import Cache
from mftorch.data.samples import Samples
from mftorch.models.gps.prior import Prior
from mftorch.models.q.actor import Actor
from mftorch.models.q.q_function import ActionValues, QFunction
from mftorch.settings import LearnerSettings
from mftorch.solvers.constant import at_least_constant
from mftorch.solvers.model_rollouts import PolicySelection
from mftorch.solvers.progress import Progress
from mftorch.tasks.budget import Ledger
from mftorch.tasks.domain import Domain, Values
from mftorch.tasks.experience import Experience
from mftorch.tasks.task import Task
from mftorch.worlds.world import World

type Metrics = dict[str, float | np.ndarray]  # an array is shown as a histogram
Trained = ActionValues | Actor  # for listed actions, and for continuous ones
type Guide = Callable[[Samples, np.ndarray], Values]  # values that show where a policy will go, given weighted samples


class Owner(Protocol):
    """What a learner's parts may know of it."""

    task: Task
    q: QFunction
    seed: int
    device: torch.device
    ledger: Ledger
    experience: Experience
    metrics: Metrics
    details: dict[str, np.ndarray]
    history: list[dict[str, float]]
    cache: Cache
    prior: Prior
    progress: Progress

    @property
    def settings(self) -> LearnerSettings: ...

    def targets(self, rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor: ...

    def bootstrap(self, values: Tensor, previous: Tensor) -> Tensor: ...

    def own_hooks(self, *hooks: str) -> list[str]: ...

    def put_aside(self, names: list[str], passed: np.ndarray) -> None: ...

    def mark_usable(self, actions: np.ndarray) -> None: ...


class Batch(NamedTuple):
    """A fixed set of samples for fitted Q-iteration."""

    samples: Samples
    weights: np.ndarray
    selection: PolicySelection | None = None  # chooses among the backup rules
    optimistic: Samples | None = None  # the same steps with doubt added to their rewards, to collect by


@dataclass
class Problem:
    """What a transfer hands to a solver: weighted samples, a world to play in, or both."""

    samples: Samples
    weights: np.ndarray
    world: World | None = None
    name: str | None = None  # of a world that is the same in every round, so that its solution still holds
    spent: int = 0  # steps of the budget that went into covering the world
    partial: bool = False  # the world may have state that its observations leave out
    uncorrected: bool = False  # the world differs from the real system, and no model could correct it
    imitation: bool = False  # the world is only a model of a simulator

    @classmethod
    def of(cls, samples: Samples) -> Problem:
        return cls(samples, np.ones(len(samples)))

    def drawn(self, count: int, rng: np.random.Generator) -> Samples:
        """`count` of the samples, if there are any, each with its weight as the chance."""
        if not len(self.samples):
            return self.samples
        rows = rng.choice(len(self.samples), count, p=self.weights / self.weights.sum())
        return replace(self.samples[rows], last=np.ones(count, bool), behaviour=None)

    def noise(self, policy: Trained) -> float:
        """The variance of a step's return that the cheap data shows, under this solution."""
        return 0.0

    def batch(self, guide: Guide, rng: np.random.Generator) -> Batch:
        """For a solver that does not play. A world adds samples where the `guide` leads."""
        return Batch(self.samples, self.weights)


class Solver(ABC):
    """Improves a policy in `domain`, within `steps` steps of a world, and keeps its state between rounds.

    If `adaptive`, it stops sooner once the return no longer improves, and `steps` becomes what it took.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    plays: ClassVar[bool] = False  # it trains on fresh rollouts
    needs_world: ClassVar[bool] = False  # it cannot learn from samples alone
    unused_hooks: ClassVar[tuple[str, ...]] = ()  # of the learner and its Q-function
    cover_steps = 0  # with which to cover a simulator, if it plays
    exploring: Values | None = None  # values to collect by that follow every real step
    backup_epsilon = 0.0  # the values are those of a policy that acts at random with this chance

    def __init__(self, learner: Owner, domain: Domain, steps: int, adaptive: bool = False):
        self.learner, self.domain, self.steps, self.adaptive = learner, domain, steps, adaptive
        self.policy: Trained | None = None
        self.solved: tuple[str, Trained] | None = None  # a named problem and its solution
        self.optimistic: ActionValues | None = None  # the values to collect by, where they are not the policy's own

    def improve(self, problem: Problem, rng: np.random.Generator) -> Trained:
        if self.solved is not None and self.solved[0] == problem.name:
            self.policy, self.optimistic = self.solved[1], None
        else:
            self.policy = solution = self.solve(problem, rng)
            if problem.partial and problem.world is not None and isinstance(solution, ActionValues):
                self.policy = at_least_constant(solution, problem.world, self.domain, self.steps)
                self.optimistic = self.optimistic if self.policy is solution else None
            self.solved = self.solved if problem.name is None else (problem.name, self.policy)
        return self.policy

    @property
    def latest(self) -> Trained:
        """The policy, once there has been a solve."""
        assert self.policy is not None
        return self.policy

    @abstractmethod
    def solve(self, problem: Problem, rng: np.random.Generator) -> Trained: ...

    def refutes(self, policy: Trained, problem: Problem, bias: float, rng: np.random.Generator) -> bool:
        """Whether `policy` falls further behind the solution than a world with this `bias` a step could explain."""
        return False

    def state_dict(self) -> dict[str, Any]:
        same = self.solved is not None and self.solved[1] is self.policy
        return {
            "policy": self.policy and self.policy.state_dict(),
            "solved": self.solved and [self.solved[0], None if same else self.solved[1].state_dict()],
        }

    def load_state_dict(self, state: dict[str, Any], restore: Callable[[dict[str, Any]], Trained]) -> None:
        self.policy = state["policy"] and restore(state["policy"])
        if state.get("solved"):
            name, saved = state["solved"]
            self.solved = name, self.policy if saved is None else restore(saved)
