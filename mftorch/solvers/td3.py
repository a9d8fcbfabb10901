"""TD3 (Fujimoto et al., 2018), for continuous actions where steps are too few to be used only once.

It is fitted Q-iteration in which an actor finds the maximum, so it also learns from weighted samples alone.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mftorch.data.samples import Samples
from mftorch.models.adam import Adam
from mftorch.models.devices import training
from mftorch.models.q.actor import NetworkActor
from mftorch.models.q.layers import Layers, Scale
from mftorch.models.q.network import Network
from mftorch.solvers.critic import regress, state_value, with_critic
from mftorch.solvers.playing import Playing
from mftorch.solvers.solver import Problem, Trained

_RATE, _MINIBATCH, _TRACKING = 2e-3, 128, 0.04
_NOISE, _SMOOTHING = 0.3, 0.1  # in half ranges: while playing, and in the targets
_BLIND_STEPS = 500
HALVING_STEPS = 20_000  # the updates a step fall from 1 to a half over this many steps
_MOST_ROWS, _MOST_NUMBERS = 200_000, 5_000_000  # in the replay buffer
_GIVEN_SHARE = 0.25  # of a minibatch, where there is a world too
_CLONING = 0.4  # with no world, the weight of staying near the logged actions (Fujimoto and Gu, 2021)
_CRITIC_ROWS = 8000
_CENTRING_ROWS, _CENTRING_SHARE = 2048, 0.5


class TD3(Playing):
    name, title = "td3", "TD3"
    rows, most_lanes, first_stage, last_stage, least_steps, later_steps = 256, 8, 2048, 16_384, 2000, 10_000
    exploring_starts, needs_world, cover_steps = 0.5, False, 1000

    def build(self) -> dict[str, nn.Module | Adam]:
        self.actions = self.domain.actions.box
        self.mean = self.layers(self.actions.size, "plain")
        self.critics = nn.ModuleList(_Critic(self.q, self.inputs.width, self.actions.size) for _ in range(2))
        self.critics, self.replay = self.critics.to(self.device), Samples.empty(len(self.domain.layout))
        self.rehearsed: tuple[Tensor, Tensor] | None = None
        self.last_replay = self.replay  # the steps of the last solve
        self.slow = nn.ModuleList(critic.frozen() for critic in self.critics)  # type: ignore[operator]
        self.adam, self.actor_adam = Adam(self.critics.parameters()), Adam(self.mean.parameters())
        parts = {"mean": self.mean, "critics": self.critics, "slow": self.slow}
        return parts | {"adam": self.adam, "actor_adam": self.actor_adam}

    def act(self, states: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        shape = len(states), self.actions.size
        if not self.scale.spread:
            return self.actions.at(rng.uniform(-1, 1, shape)), states[:, :0]
        mean = self.mean(self.inputs(states)).cpu().numpy().clip(-1, 1)
        return self.actions.at(mean + _NOISE * rng.standard_normal(shape)), states[:, :0]

    def train(self, rollout: Samples, problem: Problem, rate: float, rng: np.random.Generator) -> Tensor:
        most = min(_MOST_ROWS, _MOST_NUMBERS // len(self.domain.layout))
        self.replay = Samples.join([self.replay, replace(rollout, behaviour=None)])[-most:]
        self.inputs.see(rollout.states)
        assert self.schedule is not None
        if len(self.replay) + len(problem.samples) < min(_BLIND_STEPS, self.schedule.end // 4):
            return torch.zeros(())
        updates = 1 + int(len(rollout) / (1 + self.schedule.spent / HALVING_STEPS))
        given = problem.drawn(int(_GIVEN_SHARE * _MINIBATCH) * updates, rng)
        played = self.replay[rng.integers(len(self.replay), size=_MINIBATCH * updates - len(given))]
        return self._update(Samples.join([played, given]), rate, 0.0)

    def solve(self, problem: Problem, rng: np.random.Generator) -> Trained:
        if problem.world is not None:
            return super().solve(problem, rng)
        if self.rehearsed is None:
            self.inputs.see(problem.samples.states)
        parts = max(1, min(self.steps, self.later_steps, 1000 + 4 * len(problem.samples)) // self.rows)
        with training(int(rng.integers(2**62)), self.device):
            for part in range(parts):
                loss = self._update(problem.drawn(_MINIBATCH * self.rows, rng), min(1, 3 - 3 * part / parts), _CLONING)
            self.note_loss(loss)
            return self.finish(self.snapshot(), problem, rng)

    def imitate(self, policy: Callable[[np.ndarray], np.ndarray], states: np.ndarray, rng: np.random.Generator) -> None:
        """Start from another policy's actions in these states, and go on rehearsing them."""
        self.inputs.see(states)
        inputs, wanted = self.inputs(states), self.tensor(self.actions.coordinates(policy(states))).float()
        self.rehearsed = inputs, wanted
        with training(int(rng.integers(2**62)), self.device):
            regress(self.mean, lambda rows: (self.mean(inputs[rows]) - wanted[rows]).square().mean(), len(states), 1500)

    def snapshot(self) -> NetworkActor:
        return NetworkActor(self.actions, self.frozen_inputs(), self.mean.eval().frozen())

    def finish(self, policy: Trained, problem: Problem, rng: np.random.Generator) -> NetworkActor:
        """Give the actor the critics' values. The next round's world may differ, so the replay buffer goes."""
        assert isinstance(policy, NetworkActor)
        states = rng.choice(np.r_[self.replay.states, problem.drawn(_CRITIC_ROWS, rng).states], _CRITIC_ROWS)
        self.last_replay, self.replay, best = self.replay, self.replay[:0], policy.best(states)
        others = (best + rng.normal(0, 1, best.shape) * rng.random((len(best), 1))).clip(-1, 1)
        with torch.no_grad():
            inputs = self.inputs(states)
            own, theirs = (
                self.scale(self._values(self.critics, inputs, self.tensor(u).float()).mean(1)) for u in (best, others)
            )
        value = state_value(self, policy.inputs(states), own)
        with torch.no_grad():
            targets = value[1](value[0](policy.inputs(states)))[:, 0] + theirs - own
        return with_critic(self, policy, value, states, self.actions.at(others), targets)

    def _update(self, steps: Samples, rate: float, cloning: float) -> Tensor:
        """One update for each minibatch of `steps`."""
        if not self.scale.spread:
            length = min(1 / (1.001 - self.domain.discounts(steps).mean()), 100)
            spread = steps.rewards.std() + 0.1 * abs(steps.rewards.mean())
            self.scale = Scale(0.0, float(spread * length**0.5 + 0.1 * length * abs(steps.rewards.mean())))
            if not self.scale.spread:  # nothing has paid yet
                return torch.zeros(())
        actions = self.tensor(self.actions.coordinates(steps.actions)).float()
        columns = (self.inputs(steps.states), actions, self.inputs(steps.next_states))
        outcomes = (self.tensor(steps.rewards), self.tensor(self.domain.discounts(steps)))
        with torch.no_grad():
            states, taken, after, *paid = (part[-_CENTRING_ROWS:] for part in columns + outcomes)
            values = self.scale(self._values(self.slow, states, taken).mean(1))
            error = self.q.typical(self._targets(after, *paid) - values, self.scale.spread)
            self.scale.centre(error, paid[1], _CENTRING_SHARE)
        tracked: Any = [list(part.parameters()) for part in (self.slow, self.critics.train())]
        for count, (states, taken, after, *paid) in enumerate(self.minibatches(columns + outcomes, _MINIBATCH, 1)):
            wanted = self.scale.standardised(self._targets(after, *paid))
            loss = self.q.loss(self._values(self.critics, states, taken), wanted[:, None].expand(-1, 2)).mean()
            self.adam.minimise(loss, rate * _RATE)
            if count % 2:
                mean = self.mean(states)
                # The gradient passes through the clip, and a penalty keeps the mean near the bounds.
                value = self.critics[0](states, mean + (mean.clamp(-1, 1) - mean).detach())
                strayed = (mean.abs() - 1).relu().square().sum(1).mean()
                if cloning:
                    strayed = strayed + cloning * value.detach().std() * (mean - taken).square().mean()
                if self.rehearsed is not None:
                    rows = torch.randint(len(self.rehearsed[0]), (_MINIBATCH,), device=self.device)
                    drift = (self.mean(self.rehearsed[0][rows]) - self.rehearsed[1][rows]).square().mean()
                    strayed = strayed + _CLONING * value.detach().std() * drift
                self.actor_adam.minimise(strayed - value.mean(), rate * _RATE / 2)
                with torch.no_grad():
                    torch._foreach_lerp_(tracked[0], tracked[1], _TRACKING)
        self.critics.eval()
        return loss * self.scale.spread**2

    @torch.no_grad()
    def _targets(self, after: Tensor, rewards: Tensor, discounts: Tensor) -> Tensor:
        onward = self.mean(after).clamp(-1, 1)
        onward = torch.add(onward, torch.randn_like(onward), alpha=_SMOOTHING).clamp(-1, 1)
        next_values = self.scale(self._values(self.slow, after, onward).amin(1, keepdim=True))
        return self.learner.targets(rewards, discounts, next_values)

    def _values(self, critics: nn.ModuleList, states: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([critic.forward(states, actions) for critic in critics], 1)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"replay": self.replay.arrays()}

    def load_state_dict(self, state: dict[str, Any], restore: Callable[[dict[str, Any]], Trained]) -> None:
        super().load_state_dict(state, restore)
        self.replay = Samples.from_tensors(state["replay"])


class _Critic(Layers):
    """A user's network sees the states alone, so the action joins its features."""

    def __init__(self, q: Network, inputs: int, size: int):
        own = None if q.network is None else q.layers(inputs, 1, "normed")
        super().__init__(q.default_body("normed"), size + (inputs if own is None else own.top.in_features), 1, "normed")
        self.features = None if own is None else own.body

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(torch.cat([states if self.features is None else self.features(states), actions], 1))
