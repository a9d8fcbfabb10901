"""Fitting a solved Q-function to real returns, without letting their noise undo it.

A few real returns are far noisier than the gaps between actions. So they are fitted by one further linear layer. It
always corrects the level of the values, but changes which action is best only as far as episodes left out bear out.
"""

import numpy as np
import torch
from torch import Tensor, nn

from mftorch.data.samples import Samples
from mftorch.estimators.cross_validation import CrossValidatedRidge
from mftorch.estimators.shrinkage import ridge
from mftorch.models.q.actor import Actor
from mftorch.models.q.features import Features
from mftorch.models.q.losses import WorkingTargets
from mftorch.models.q.residual import CorrectedActor, CorrectedValues, Residual
from mftorch.solvers.solver import Owner, Trained
from mftorch.tasks.domain import Domain

MOST_ROWS = 30_000  # the latest real steps
_MOST_WEIGHTS, _MOST_CENTRES, _MOST_LINEAR = 800, 128, 32
_BLOCK = 25  # steps, which share most of their returns' noise
_SCALES = np.logspace(-4, 4, 9)
_LEAST_STEEPNESS = 0.25
_LOSS_STEPS = 5  # toward the minimum of a loss of the user's own, for each set of returns


class Refit:
    """`noise` is a variance that the returns are known to have, whether or not these few show it. Without
    `improve`, only the level is fitted."""

    def __init__(
        self,
        base: Trained,
        samples: Samples,
        domain: Domain,
        learner: Owner,
        noise: float,
        improve: bool,
        rng: np.random.Generator,
    ):
        device, loss = learner.device, learner.q.own_loss
        self._working = loss and WorkingTargets(loss)
        self.base, self.device, self.continuous = base, device, domain.actions.continuous
        self.baseline = action_values(base, samples, domain)
        if isinstance(base, Actor):
            (value, best, root), size = base.quadratic(samples.states), samples.actions.shape[1]
            away = domain.actions.coordinates(samples.actions) - best
            self.effects = 2 * np.einsum("nk,nkj,nij->ni", away, root, root)
            self.extra = (self.baseline - value)[:, None]
            self.reach = torch.tensor(
                np.c_[np.quantile(away, 0.01, 0).clip(max=0), np.quantile(away, 0.99, 0).clip(min=0)].T
            )
        else:
            size = len(domain.actions)
            self.effects, self.extra = domain.actions.certain(samples.actions), np.zeros((len(samples), 0))
        self.features = _features(
            samples.states, domain, int(np.clip(_MOST_WEIGHTS // size, 1, _MOST_CENTRES)), device, rng
        )
        self.basis = Residual(self.features, torch.eye(self._width(samples), dtype=torch.float64, device=device))(
            samples.states
        )
        self.gram, self.actions = self.basis.T @ self.basis, None
        if improve:
            # What an action does is measured apart from the state, on which the choice of action depends.
            both = np.c_[self.effects, self.extra]
            both = both - self.basis @ np.linalg.solve(self.gram + np.eye(len(self.gram)), self.basis.T @ both)
            design = np.c_[(self.basis[:, :, None] * both[:, None, :size]).reshape(len(both), -1), both[:, size:]]
            self.actions = CrossValidatedRidge(design, (samples.ages % _BLOCK == 0).cumsum(), noise)

    def working(self, returns: Tensor) -> np.ndarray:
        """(N,) what to `fit` by least squares, so as to minimise the Q-function's loss on these returns."""

        def least_squares(targets: Tensor) -> Tensor:
            self.fit(targets.numpy())
            return targets - torch.from_numpy(self.errors)

        returns = returns.cpu()
        return (returns if self._working is None else self._working(returns, least_squares, _LOSS_STEPS)).numpy()

    @property
    def loss(self) -> float:
        return float(np.square(self.errors).mean())

    def fit(self, returns: np.ndarray, level_only: bool = False) -> Trained:
        """The base, corrected toward these (N,) returns."""
        errors, (width, size) = returns - self.baseline, (len(self.gram), self.effects.shape[1])
        slopes, steepness = np.zeros((width, size)), 1.0
        if self.actions is not None and not level_only:
            found = self.actions.fit(errors - self.basis @ self._level(errors))
            slopes, steepness = (
                found[: slopes.size].reshape(slopes.shape),
                max(1 + found[slopes.size :].sum(), _LEAST_STEEPNESS),
            )
            errors = errors - (self.basis @ slopes * self.effects).sum(1) - (steepness - 1) * self.extra.sum(1)
        level = self._level(errors)
        residual = Residual(self.features, torch.tensor(np.c_[level, slopes], device=self.device))
        self.errors = errors - self.basis @ level
        return (
            CorrectedActor(self.base, residual, steepness, self.reach)
            if isinstance(self.base, Actor)
            else CorrectedValues(self.base, residual)
        )

    def _level(self, errors: np.ndarray) -> np.ndarray:
        centre, local = errors.mean(), len(self.features.centres)
        left = errors - centre
        scales = _SCALES * (left.var() + 1e-100)
        weights = ridge(self.gram, self.basis.T @ left, float(left @ left), len(left), scales)[0]
        weights[:local] += centre  # these features sum to 1
        return weights

    def _width(self, samples: Samples) -> int:
        return self.features(self.features.inputs(samples.states[:1])).shape[1]


def action_values(policy: Trained, samples: Samples, domain: Domain) -> np.ndarray:
    """(N,) the value of each step's own action."""
    if isinstance(policy, Actor):
        return policy.values(samples.states, samples.actions)
    return policy(samples.states)[range(len(samples)), samples.actions]


def step_values(policy: Trained, samples: Samples, domain: Domain) -> np.ndarray:
    """(N,) each step's reward, plus the discounted value of the best action where it led."""
    after = samples.next_states
    best = policy.quadratic(after).value if isinstance(policy, Actor) else domain.modelled_values(after, policy).max(1)
    return samples.rewards + domain.discounts(samples) * best


def _features(
    states: np.ndarray, domain: Domain, most: int, device: torch.device, rng: np.random.Generator
) -> Features:
    """Radial basis features and, for few columns, the columns themselves, which carry a trend further."""
    features = Features.covering(domain.layout, states, most, lambda *_: nn.Hardtanh(-3, 3), device, rng, most)
    if not features.exact and features.scaling.width <= min(_MOST_LINEAR, most):
        features.standardise(features.inputs(states))
    return features
