"""What a user could do with the cheap data in place of IW-FQI or MFMC. They get the solver that those would."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mftorch.data.samples import Samples
from mftorch.errors import InputError
from mftorch.learners.base import Learner
from mftorch.learners.composed import Composed
from mftorch.models.q.actor import Actor
from mftorch.settings import BaselineSettings
from mftorch.solvers.anchors import imitating
from mftorch.solvers.bellman import OneStep
from mftorch.solvers.fitted import REFINING_ITERATIONS, FittedQ
from mftorch.solvers.iteration import Iteration
from mftorch.solvers.lifting import lifted
from mftorch.solvers.loop_policy import LoopPolicy
from mftorch.solvers.solver import Problem, Solver, Trained
from mftorch.solvers.td3 import TD3
from mftorch.tasks.simulator import Simulator
from mftorch.tasks.system import Policy
from mftorch.transfer.driving import Lending
from mftorch.transfer.source_samples import sources_of
from mftorch.transfer.transfer import Transfer
from mftorch.transfer.unweighted import Unweighted

_REHEARSED_STATES = 2500


class ControllerOnly(Learner):
    """The task's controller as it is."""

    name = "controller"
    takes_continuous_actions = takes_loops = True

    def update(self, rng: np.random.Generator) -> LoopPolicy:
        if (loop := self.task.loop) is None or not loop.controlled:
            raise InputError("The task has no controller.")
        return LoopPolicy(loop, np.zeros(loop.size))

    def collector(self, real: bool = True) -> Policy:
        return self.greedy()


class CheapOnly(Composed):
    """Solves the simulator, or the sources' samples, as if they were the real system."""

    name = "cheap_only"
    Settings = BaselineSettings
    settings: BaselineSettings
    counter_class = None
    starts_from_cheap_data = True

    def update(self, rng: np.random.Generator) -> Trained | LoopPolicy:
        if self.task.equations or self.task.loop:
            return super().update(rng)
        transfer = self.transfer
        assert isinstance(transfer, Unweighted)
        policy = self.solver.improve(transfer.fit(self.cheap_target[:0], rng), rng)
        if len(self.target):
            policy = self.adapted(policy, transfer, rng)
        return lifted(policy, self, self.target[:0], rng) if self.mapped else policy

    def adapted(self, pretrained: Trained, cheap: Unweighted, rng: np.random.Generator) -> Trained:
        """What the real samples make of the pre-trained policy."""
        return pretrained

    def continued(self, pretrained: Trained, samples: Samples, states: np.ndarray, rng: np.random.Generator) -> Trained:
        """An actor that starts as the pre-trained one is in `states`, and is then trained on `samples`."""
        solver = TD3(self, self.solver.domain, TD3.later_steps)
        solver.imitate(pretrained, states, rng)
        return solver.improve(Problem.of(samples), rng)

    def make_transfer(self, solver: Solver) -> Transfer:
        if not (self.task.simulators if self.settings.simulator else sources_of(self.task)):
            raise InputError(f"The task has no {'simulator' if self.settings.simulator else 'sources'}.")
        return Unweighted(self, solver, self.lows, not self.settings.simulator)

    def lending(self) -> Lending:
        if self.task.loop is not None:
            if type(self) is not CheapOnly or not (self.task.sources or self.task.simulators):
                raise InputError(
                    "With controller, safe, history or max_action_change, the baselines are controller, high_only and, "
                    "where there is cheap data, cheap_only."
                )
            return Lending(target=False, sources=not self.settings.simulator)
        if isinstance(self, FineTuned) or not self.task.sources:
            raise InputError("With dynamics, the baselines need sources, and are high_only, cheap_only and pooled.")
        return Lending(target=isinstance(self, Pooled), sources=True)

    def simulators(self) -> dict[str, Simulator]:
        if self.settings.simulator:
            return {f"simulator_{number}": low for number, low in enumerate(self.task.simulators, 1)}
        sources = sources_of(self.task).items()
        return {name: source[1] for name, source in sources if isinstance(source, tuple) and source[0].whole}

    @property
    def has_cheap_data(self) -> bool:
        return True


class Pooled(CheapOnly):
    """Fitted Q-iteration on the cheap and the expensive samples together, all with the weight 1."""

    name = "pooled"

    def adapted(self, pretrained: Trained, cheap: Unweighted, rng: np.random.Generator) -> Trained:
        samples = Samples.join([self.cheap_target, cheap.samples(rng)])
        if self.task.actions.continuous:
            return self.continued(pretrained, samples, samples.states, rng)
        return FittedQ(self, self.solver.domain, 0).improve(Problem.of(samples), rng)


class FineTuned(CheapOnly):
    """Pre-trained on the cheap samples, then trained on the expensive ones alone.

    A closed-form layer would forget everything at once, so the pre-trained action gaps are rehearsed. The
    expensive samples hold nine tenths of the weight, and so prevail wherever there are any.
    """

    name = "fine_tuned"

    def adapted(self, pretrained: Trained, cheap: Unweighted, rng: np.random.Generator) -> Trained:
        target, size, states = self.cheap_target, len(self.target), cheap.samples(rng).states
        if isinstance(pretrained, Actor):
            return self.continued(pretrained, target, states, rng)
        fitted, states = FittedQ(self, self.solver.domain, 0), rng.choice(states, _REHEARSED_STATES)
        anchors = imitating(states, pretrained(states), self.device)
        design = replace(fitted.design(target, np.ones(size), rng), iterations=REFINING_ITERATIONS)
        design, (rewards, discounts) = anchors.added_to(design, 9 * len(anchors.actions) / size), fitted.tensors(target)
        targets = OneStep(self, rewards, discounts)

        def backup(values: Tensor) -> Tensor:
            return torch.cat([targets(values[:size]), anchors.backup(values[size:])])

        iteration = Iteration(
            self.q, design, pretrained(design.queries), fitted.domain.allowed(design.queries), pretrained
        )
        values, self.metrics["train/loss"] = iteration.run(backup)
        return values
