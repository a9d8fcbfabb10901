"""Q(lambda) on a layer-normed network, with no replay and no target network (after Gallici et al., 2024)."""

from collections.abc import Iterator
from copy import copy

import numpy as np
import torch
from torch import Tensor, nn

from mftorch.data.samples import Samples
from mftorch.estimators.returns import accumulate, following
from mftorch.models.adam import Adam
from mftorch.models.q.q_network import ENLARGED, QNetwork, duelling, narrowed
from mftorch.solvers.playing import Playing
from mftorch.solvers.solver import Problem
from mftorch.tasks.domain import legal_or_all
from mftorch.worlds.rollouts import Lanes

_RATE, _TRACE, _EPOCHS, _MINIBATCH = 2e-3, 0.85, 3, 256
# The lanes explore at rates spread over this range (Horgan et al., 2018). The calmest meet the greedy policy's own
# mistakes, such as a loop that any random action would break.
_EPSILONS = 0.003, 0.4
_LONGEST_REPEAT = 50  # a random action is held for a heavy-tailed number of steps (Dabney et al., 2021)
_REPEATING = 4  # one lane in so many does that
_AVERAGED = 0.5  # the policy's weights are a moving average, which keeps this share at each rollout
_PLANNED_STEPS = 128
_GIVEN_SHARE = 0.25  # as many weighted samples as this share of a rollout join it


class QLambda(Playing):
    name, title = "q_lambda", "Q(lambda)"
    rows, first_stage, last_stage, least_steps, later_steps = 4096, 8192, 131_072, 50_000, 400_000
    exploring_starts = 0.5

    def build(self) -> dict[str, nn.Module | Adam]:
        self.network = self.layers(1 + len(self.domain.actions), "normed")
        self.average, self.adam = self.network.frozen(), Adam(self.network.parameters())
        return {"network": self.network, "average": self.average, "adam": self.adam}

    def begin(self, lanes: Lanes) -> None:
        self.epsilons = np.geomspace(*_EPSILONS, len(lanes) + 2)[1:-1]
        self.plan: Iterator[np.ndarray] = iter(())

    def act(self, states: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The note is whether the action is the greedy one."""
        if (planned := next(self.plan, None)) is None:
            self.plan = iter(self._random_actions(rng))
            planned = next(self.plan)
        leads = self.network.forward(self.inputs(states)).cpu().numpy()[:, 1:]
        if self.domain.restricted:
            legal = legal_or_all(self.domain.allowed(states))
            leads, other = np.where(legal, leads, -np.inf), (rng.random(legal.shape) + legal).argmax(1)
            planned = np.where((planned < 0) | legal[range(len(states)), planned], planned, other)
        best = leads.argmax(1)
        actions = np.where(planned < 0, best, planned)
        return actions, (actions == best)[:, None]

    def _random_actions(self, rng: np.random.Generator) -> np.ndarray:
        """(T, N) the random action of each lane at each of the next steps, or -1 where it is greedy."""
        shape = _PLANNED_STEPS, len(self.epsilons)
        times = np.arange(_PLANNED_STEPS)[:, None]
        begins = rng.random(shape) < (self.epsilons if self.scale.spread else 1)
        lengths = np.zeros(shape, int)
        lengths[begins] = np.minimum(rng.zipf(2, begins.sum()), _LONGEST_REPEAT)
        if self.scale.spread:  # until something has paid, all lanes search far
            lengths = np.where(np.arange(shape[1]) % _REPEATING, begins, lengths)
        # Of the repeats that overlap, the one that lasts longest prevails.
        count = len(self.domain.actions)
        until, action = np.divmod(
            np.maximum.accumulate((times + lengths) * begins * count + rng.integers(count, size=shape) * begins), count
        )
        return np.where(times < until, action, -1)

    def train(self, rollout: Samples, problem: Problem, rate: float, rng: np.random.Generator) -> Tensor:
        self.inputs.see(rollout.states)
        self.plan = self.plan if self.scale.spread else iter(())
        assert rollout.behaviour is not None
        greedy = rollout.behaviour[:, 0] | (not self.scale.spread)
        given = problem.drawn(int(_GIVEN_SHARE * len(rollout)), rng)
        rollout, greedy = Samples.join([rollout, given]), np.r_[greedy, np.zeros(len(given), bool)]
        inputs, actions = self.inputs(rollout.states), self.tensor(rollout.actions)[:, None]
        barred = self._barred(rollout.states)
        with torch.no_grad():
            targets, errors = self._targets(rollout, greedy, inputs, actions, barred)
            # The level of all values moves at once, or the network would spend itself on following it.
            self.scale.level += float(self.q.typical(errors, self.scale.spread)) * bool(self.scale.spread)
            self.scale.follow(targets, self.network.top, self.average.top)
        if not self.scale.spread:  # nothing has paid yet
            return targets.sum()
        # A value is linear in the outputs, and one product is far quicker to differentiate than `duelling`.
        shares = duelling(torch.eye(1 + len(self.domain.actions), dtype=inputs.dtype, device=self.device)).T[
            actions[:, 0]
        ]
        columns = (inputs, shares, self.scale.standardised(targets)[:, None], *([] if barred is None else [barred]))
        self.network.train()
        for states, taken, wanted, *illegal in self.minibatches(columns, _MINIBATCH, _EPOCHS):
            outputs = self.network.forward(states)
            loss = self.q.loss((outputs * taken).sum(1, keepdim=True), wanted).mean()
            if illegal:  # no target ever reaches these outputs, and none may pass for a state's value
                values = duelling(outputs)
                best = values.detach().masked_fill(illegal[0], -torch.inf).amax(1, keepdim=True)
                loss = loss + ((values - best).relu() * illegal[0]).square().mean()
            self.adam.minimise(loss, rate * _RATE)
        with torch.no_grad():
            current = self.network.eval().state_dict()
            for name, averaged in self.average.state_dict().items():
                if averaged.is_floating_point():
                    averaged.lerp_(current[name], 1 - _AVERAGED)
                else:
                    averaged.copy_(current[name])
        return loss * self.scale.spread**2

    def snapshot(self) -> QNetwork:
        return QNetwork(self.frozen_inputs(), self.average.frozen(), copy(self.scale))

    def _targets(
        self, steps: Samples, greedy: np.ndarray, inputs: Tensor, actions: Tensor, barred: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Watkins's lambda-returns plus the part of each action's gap that keeps it enlarged, and their errors."""
        values = self._values(self.network, inputs, barred)
        # Most steps end where the next row starts.
        next_values, apart = values.roll(-1, 0), (steps.next_states != np.roll(steps.states, -1, 0)).any(1)
        next_values[self.tensor(apart)] = self._values_at(self.network, steps.next_states[apart])
        if self.learner.own_hooks("bootstrap"):  # only then is the averaged network worth asking
            next_values = self.learner.bootstrap(next_values, self._values_at(self.average, steps.next_states))
        rewards, discounts = self.tensor(steps.rewards), self.tensor(self.domain.discounts(steps))
        carry = discounts * _TRACE * following(self.tensor(greedy)) * self.tensor(~steps.last)
        one_step = self.learner.targets(rewards, discounts, next_values)
        returns = accumulate(one_step - carry * next_values.amax(1), carry)
        best = values.amax(1)
        gaps = (values.gather(1, actions)[:, 0] - best).nan_to_num(neginf=0)
        return returns + (ENLARGED - 1) * gaps, returns - best - gaps

    def _values(self, network: nn.Module, inputs: Tensor, barred: Tensor | None) -> Tensor:
        enlarged = duelling(network(inputs))
        if barred is None:
            return self.scale(narrowed(enlarged))
        return self.scale(narrowed(enlarged.masked_fill(barred, -torch.inf))).masked_fill(barred, -torch.inf)

    def _values_at(self, network: nn.Module, states: np.ndarray) -> Tensor:
        return self._values(network, self.inputs(states), self._barred(states))

    def _barred(self, states: np.ndarray) -> Tensor | None:
        return self.tensor(~legal_or_all(self.domain.allowed(states))) if self.domain.restricted else None
