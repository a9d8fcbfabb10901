"""MFMC among discrete states.

A pair's continuation is `mean(W) - alpha * (mean(W) - E_simulator[W])`, for the values W of its real outcomes.
The alpha with the least posterior error is the simulator's share of the pair's Dirichlet posterior, which falls to
0 as the pair is tried more. The luck of later actions never enters, because every backup is an expectation.
"""

from typing import Protocol

import numpy as np

from mftorch.data.samples import Samples
from mftorch.estimators import control_variates as cv
from mftorch.estimators.shrinkage import TINY
from mftorch.models.counts.posterior import Posterior
from mftorch.models.counts.solution import Solution
from mftorch.settings import MFMCSettings
from mftorch.solvers.solver import Owner
from mftorch.transfer.counting import Counter


class _Controlling(Owner, Protocol):
    @property
    def settings(self) -> MFMCSettings: ...

    def alpha(
        self, returns: np.ndarray, controls: np.ndarray, episode: np.ndarray, trust: np.ndarray
    ) -> np.ndarray: ...


class ControlledCounter(Counter):
    learner: _Controlling

    def prepare(self) -> None:
        if self.lows and not self.sources:
            self.survey()

    def solve(self, target: Samples) -> Solution:
        settings, own_alpha = self.learner.settings, self.learner.own_hooks("alpha")
        returns = settings.returns
        rules, real = self.rules(settings.calibrate, returns), self.real_tally(target)
        posterior = (Posterior if own_alpha or not returns else Posterior.sifted)(real, self.sources, rules)
        shares, tried = posterior.shares, real.tries > 0
        if not returns:
            shares = posterior.prior.shares + 1e-9 * posterior.prior.covered
            shares /= shares.sum(0) + TINY
        elif not settings.control_variate:
            shares = shares * ~tried
        elif own_alpha and self.sources and len(target):
            pairs = self.rows(target).pairs
            plain, controls = self.controls(Solution(posterior, shares), target)
            alpha = self.learner.alpha(plain, controls, target.episode, np.r_[1, shares[:, pairs].mean(1)])
            sums = [np.bincount(pairs, row, len(tried)) for row in np.broadcast_to(alpha, controls.shape).T[1:]]
            asked = (sums / np.maximum(real.tries, 1)).clip(min=0) * posterior.prior.covered
            shares = np.where(tried, asked / np.maximum(asked.sum(0), 1), shares)
        return Solution(posterior, shares)

    def controls(self, solution: Solution, target: Samples) -> tuple[np.ndarray, np.ndarray]:
        """The (N,) one-step returns, measured from the calibrated simulators' values, and the (N, 1 + K) controls.

        Column 0 is for the action terms, of which nothing is left.
        """
        posterior, steps = solution.posterior, self.rows(target)
        prior, paid = posterior.prior, posterior.paid.mean
        arrival_values = (
            paid.arrival + self.learner.task.gamma * np.r_[solution.state_values, 0 * solution.state_values]
        )
        expected = np.array([chances[steps.pairs] @ arrival_values for chances in prior.chances]).reshape(
            -1, len(steps)
        )
        residuals = (arrival_values[steps.outcomes] - expected) * prior.covered[:, steps.pairs]
        mixture = prior.shares[:, steps.pairs]
        baseline = paid.pair[steps.pairs] + (mixture * expected).sum(0) / (mixture.sum(0) + TINY)
        baseline = np.where(mixture.any(0), baseline, solution.values.flat[steps.pairs])
        return self.one_step(solution, target) - baseline, np.c_[np.zeros(len(steps)), residuals.T]

    def report(self, solution: Solution, target: Samples) -> None:
        if not (self.sources and len(target)):
            return
        posterior, pairs = solution.posterior, self.rows(target).pairs
        (plain, controls), alpha = self.controls(solution, target), solution.shares[:, pairs].T
        corrected = plain - (alpha * controls[:, 1:]).sum(1)
        measured = {
            "alpha": alpha.sum(1).mean(),
            "alpha_action": 1.0,
            "trust": posterior.shares[:, pairs].sum(0).mean(),
            "correlation": cv.correlation(plain, controls[:, 1:] @ posterior.prior.mixture_weights),
            "variance_plain": plain.var(),
            "variance_corrected": corrected.var(),
            "variance_ratio": cv.variance_ratio(corrected, plain),
            "reward_slope": posterior.paid.slopes[: len(posterior.sources)].sum(),
            "same_action": posterior.prior.views[:, :: self.actions].sum((0, 1)).mean(),
        }
        self.learner.metrics |= {f"control_variate/{name}": value for name, value in measured.items()}
