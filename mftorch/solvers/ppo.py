"""Proximal policy optimisation (Schulman et al., 2017), for continuous actions in a world that is cheap to step."""

from copy import copy

import numpy as np
import torch
from torch import Tensor, nn

from mftorch.data.samples import Samples
from mftorch.estimators.returns import accumulate
from mftorch.models.adam import Adam
from mftorch.models.q.actor import NetworkActor
from mftorch.solvers.critic import with_critic
from mftorch.solvers.playing import Playing
from mftorch.solvers.solver import Problem, Trained
from mftorch.worlds.rollouts import Lanes

_RATE, _TRACE, _CLIP = 1e-3, 0.95, 0.2
_UPDATES, _MOST_MINIBATCHES, _LEAST_MINIBATCH, _MOST_EPOCHS = 48, 8, 256, 12  # for each rollout
# A slow simulator pays for few steps. Within that many, a rollout is cut to the steps of a few episodes, so that short
# episodes bring more updates.
_FEW_STEPS, _EPISODES, _LEAST_ROWS = 600_000, 16, 1024
_LEAST_FIRST_NOISE, _LEAST_LATER_NOISE, _FRESH_NOISE = 0.35, 0.2, 0.45  # standard deviations, in half ranges
_MUCH_LOST = 0.25  # of all that was ever gained
_WIDE_DIMENSIONS = 3  # so many get a first noise of 1. Wide noise on more of them drowns what each one does.
_ASTRAY = 0.3  # the share of uniform actions while the critic's samples are played


class PPO(Playing):
    name, title = "ppo", "PPO"
    rows, first_stage, last_stage, least_steps, later_steps = 4096, 8192, 131_072, 20_000, 300_000
    twins, restart_loss = 2, 0.6

    def build(self) -> dict[str, nn.Module | Adam]:
        self.actions = self.domain.actions.box
        self.mean, self.value = self.layers(self.actions.size, "smooth"), self.layers(1, "smooth")
        self.first_noise = noise = np.clip(_WIDE_DIMENSIONS / self.actions.size, _LEAST_FIRST_NOISE, 1)
        self.log_noise = nn.Parameter(self.tensor(np.full(self.actions.size, np.log(noise), np.float32)))
        self.adam = Adam([*self.mean.parameters(), *self.value.parameters(), self.log_noise], epsilon=1e-6)
        return {"mean": self.mean, "value": self.value, "noise": nn.ParameterList([self.log_noise]), "adam": self.adam}

    def rollout_rows(self, horizon: int | None = None) -> int:
        early = self.schedule is not None and self.schedule.spent < _FEW_STEPS
        return min(super().rollout_rows(), max(_EPISODES * horizon, _LEAST_ROWS) if horizon and early else self.rows)

    def begin(self, lanes: Lanes) -> None:
        self.lanes = lanes
        if self.schedule is not None and len(self.schedule.marks) <= 1 and self.policy is not None:
            # A policy that has lost much in a changed world needs other habits, and not only a finer touch.
            lost = self.lost(self.schedule.scores[0]) > _MUCH_LOST
            self.log_noise.data.clamp_(min=np.log(min(_FRESH_NOISE, self.first_noise) if lost else _LEAST_LATER_NOISE))
        self.spread = self.log_noise.detach().exp().cpu().numpy()

    def act(self, states: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The note is the draw, before it is clipped to the bounds."""
        mean = self.mean.forward(self.inputs(states)).cpu().numpy()
        drawn = mean + self.spread * self.noise(rng)
        return self.actions.at(drawn), drawn

    def noise(self, rng: np.random.Generator) -> np.ndarray:
        """(N, K) standard normal draws for the lanes."""
        return rng.standard_normal((len(self.lanes), self.actions.size))

    def train(self, rollout: Samples, problem: Problem, rate: float, rng: np.random.Generator) -> Tensor:
        assert rollout.behaviour is not None
        inputs, drawn = self.inputs(rollout.states), self.tensor(rollout.behaviour).float()
        with torch.no_grad():
            before = self._log_density(self.mean(inputs), drawn)
            if not self.inputs.count:  # the first actions ignored the states, whose scale was unknown
                self.inputs.see(rollout.states)
                inputs = self.inputs(rollout.states)
            values, discounts = self.scale(self.value(inputs))[:, 0], self.domain.discounts(rollout)
            errors = self._one_step(rollout) - values
            shift = self.scale.centre(self.q.typical(errors, self.scale.spread), self.tensor(discounts))
            values, errors = values + shift, errors - shift * self.tensor(1 - discounts)
            advantages = accumulate(errors, self.tensor(discounts * _TRACE * ~rollout.last))
            self.scale.follow(targets := values + advantages, self.value.top)
        if not self.scale.spread:  # nothing has paid yet
            return targets.sum()
        advantages = self._without_shared_luck(advantages)
        advantages = ((advantages - advantages.mean()) / (advantages.std() + 1e-6 * self.scale.spread)).float()
        self.value.train()
        columns = (inputs, drawn, before, advantages, self.scale.standardised(targets)[:, None])
        count = int(np.clip(len(rollout) // _LEAST_MINIBATCH, 1, _MOST_MINIBATCHES))
        batches = self.minibatches(columns, len(rollout) // count, min(_UPDATES // count, _MOST_EPOCHS))
        for states, taken, old, lead, wanted in batches:
            ratio = (self._log_density(self.mean(states), taken) - old).clamp(max=10).exp()
            gain = torch.minimum(ratio * lead, ratio.clamp(1 - _CLIP, 1 + _CLIP) * lead).mean()
            loss = self.q.loss(self.value(states), wanted).mean()
            self.adam.minimise(loss / 2 - gain, rate * _RATE)
        self.value.eval()
        self.inputs.see(rollout.states)
        self.spread = self.log_noise.detach().exp().cpu().numpy()
        return loss * self.scale.spread**2

    def snapshot(self) -> NetworkActor:
        return NetworkActor(self.actions, self.frozen_inputs(), self.mean.frozen())

    def finish(self, policy: Trained, problem: Problem, rng: np.random.Generator) -> NetworkActor:
        """Fit its action values to steps that now and then go astray, and to the problem's weighted samples."""
        assert problem.world is not None and isinstance(policy, NetworkActor)

        def act(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            near = policy.best(states) + self.spread * rng.standard_normal((len(states), self.actions.size))
            drawn = np.where(rng.random((len(states), 1)) < _ASTRAY, rng.uniform(-1, 1, near.shape), near)
            return self.actions.at(drawn), drawn

        steps = Lanes(problem.world, self.domain, self.most_lanes, self.exploring_starts, rng).run(
            act, self.rollout_rows()
        )
        steps = Samples.join([steps, problem.drawn(len(steps) // 2, rng)])
        with torch.no_grad():
            targets = self._one_step(steps)
        # The value network knows the latest scaling of its inputs, which an earlier actor's has all but reached.
        return with_critic(self, policy, (self.value.frozen(), copy(self.scale)), steps.states, steps.actions, targets)

    def _without_shared_luck(self, advantages: Tensor) -> Tensor:
        """An input-dependent baseline (Mao et al., 2019). Twins meet the same disturbances but draw their own
        actions, so the others' advantages are a control variate for each."""
        twins = self.lanes.twins
        if twins == 1 or len(advantages) % len(self.lanes):
            return advantages
        own = advantages.reshape(twins, -1) - advantages.mean()
        others = (own.sum(0) - own) / (twins - 1)
        share = ((own * others).sum() / others.square().sum()).nan_to_num().clamp(0, 1)
        return (own - share * others).ravel()

    def _one_step(self, steps: Samples) -> Tensor:
        next_values = self.scale(self.value(self.inputs(steps.next_states)))
        discounts = self.domain.discounts(steps)
        return self.learner.targets(self.tensor(steps.rewards), self.tensor(discounts), next_values)

    def _log_density(self, mean: Tensor, drawn: Tensor) -> Tensor:
        return -0.5 * ((drawn - mean) * (-self.log_noise).exp()).square().sum(1) - self.log_noise.sum()
