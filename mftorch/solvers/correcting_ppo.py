"""PPO for the correction of a controller."""

import math

import numpy as np
from torch import Tensor

from mftorch.data.samples import Samples
from mftorch.solvers.ppo import PPO
from mftorch.solvers.solver import Problem
from mftorch.worlds.rollouts import Lanes

_FIRST_NOISE, _LATER_NOISE, _LAST_NOISE = 0.25, 0.15, 0.03  # in units
_RATE = 2.0  # times PPO's own, at the first noise


class CorrectingPPO(PPO):
    """Where every wobble costs, a learned noise dies out before bold moves are found. So it falls on a schedule, and
    the learning rate falls with it, since each update may only move the policy by a part of its noise."""

    restart_loss, later_steps, least_steps = math.inf, 150_000, 10**9

    def rollout_rows(self, horizon: int | None = None) -> int:
        """A model's steps cost less than further updates would."""
        return super().rollout_rows()

    def begin(self, lanes: Lanes) -> None:
        super().begin(lanes)
        self._set_noise()

    def noise(self, rng: np.random.Generator) -> np.ndarray:
        """Twins draw opposite noise (antithetic sampling). What a wobble costs in either direction then cancels."""
        drawn, half = super().noise(rng), len(self.lanes) // 2
        return drawn if self.lanes.twins == 1 else np.r_[drawn[:half], -drawn[:half]]

    def train(self, rollout: Samples, problem: Problem, rate: float, rng: np.random.Generator) -> Tensor:
        loss = super().train(rollout, problem, rate * _RATE * float(self.spread[0]) / _FIRST_NOISE, rng)
        self._set_noise()
        return loss

    def _set_noise(self) -> None:
        assert self.schedule is not None
        first = _FIRST_NOISE if self.policy is None else _LATER_NOISE
        noise = first * (_LAST_NOISE / first) ** (self.schedule.spent / self.schedule.total)
        self.log_noise.data.fill_(math.log(noise))
        self.spread = self.log_noise.detach().exp().cpu().numpy()
