"""Multi-fidelity Monte Carlo control (after Khairy and Balaprakash, 2023), in a form that is consistent.

The control is split into action terms, whose mean is zero whatever the simulator, and transition terms, whose
mean is zero only where it is right. Evidence of the latter's bias takes away their coefficient, so more
high-fidelity data leads to the high-fidelity values.
"""

import warnings

import numpy as np
import torch
from torch import Tensor

from mftorch.errors import InputError, MftorchWarning
from mftorch.estimators import control_variates as cv
from mftorch.estimators.returns import accumulate, advantages
from mftorch.learners.composed import REFITS
from mftorch.learners.mc import MC
from mftorch.learners.promotion import Promotion
from mftorch.models.scaling import Scaling
from mftorch.settings import MFMCSettings
from mftorch.solvers.loop_policy import LoopPolicy
from mftorch.solvers.refit import MOST_ROWS, Refit
from mftorch.solvers.returns import Episodes, Returns, real_episodes
from mftorch.solvers.solver import Solver, Trained
from mftorch.tasks.simulator import Simulator
from mftorch.transfer.calibrating import CalibratedProblem, Calibrating
from mftorch.transfer.counted_mfmc import ControlledCounter
from mftorch.transfer.transfer import Transfer


class MFMC(MC):
    """Trains on high-fidelity returns corrected by control variates from the task's simulators."""

    name = "mfmc"
    Settings = MFMCSettings
    settings: MFMCSettings
    counter_class = ControlledCounter
    starts_from_cheap_data = takes_prior = True

    def update(self, rng: np.random.Generator) -> Trained | LoopPolicy:
        if self.task.loop is not None:
            return super().update(rng)
        promotion = Promotion(self)
        problem = self.transfer.fit(self.cheap_target, rng)
        if problem is None:
            self.metrics["control_variate/trust"] = 0.0
            return self.learn_alone(rng)
        policy = self.solve(problem, rng)
        if isinstance(problem, CalibratedProblem) and self.settings.returns:
            policy = self.fit_returns(policy, problem, rng)
        return self.promoted(policy, promotion, problem, rng)

    def fit_returns(self, low: Trained, problem: CalibratedProblem, rng: np.random.Generator) -> Trained:
        """Improve the simulator's Q-function, `low`, on the corrected real returns."""
        target, solved = self.target[-MOST_ROWS:], self.solver.latest
        episodes = real_episodes(target, self.domain, self.settings, self.solver.backup_epsilon, self.device, rng)
        points = Scaling.of(self.task.layout, target.states)(target.states)
        residuals, trust, bias = problem.residuals(solved, points)
        # Where the real steps bear the simulator out, their returns could only add noise to its policy.
        improve = not problem.agrees or self.mapped
        refit = Refit(low, target, self.domain, self, problem.noise(solved), improve, rng)
        policy = low
        for _ in range(REFITS):
            returns = episodes.returns(policy)
            terms = self.controls(episodes, returns, episodes.choices(policy, low), episodes.tensor(residuals))
            plain, controls = refit.working(returns.values) - refit.baseline, terms.cpu().numpy()
            alpha = self.alpha(plain, controls, target.episode, np.r_[1, trust]) * self.settings.control_variate
            corrected = plain - (alpha * controls).sum(1)
            policy = refit.fit(refit.baseline + corrected)
        # The returns also show the network's own errors, and a correction of those can mislead in other states.
        if not (problem.agrees or self.mapped) and self.solver.refutes(policy, problem, bias, rng):
            policy = refit.fit(refit.baseline + corrected, level_only=True)
        if "train/loss" in self.metrics:
            self.metrics["train/simulator_loss"] = self.metrics["train/loss"]
        self.metrics |= {"train/loss": refit.loss, "control_variate/trust": trust[0]}
        self.log_control(plain, corrected, controls, np.broadcast_to(alpha, controls.shape).mean(0))
        return policy

    def controls(self, episodes: Episodes, returns: Returns, next_low: Tensor, residuals: Tensor) -> Tensor:
        """(N, 1 + K) the action terms and each simulator's transition terms, summed as the returns are."""
        luck = returns.traces * advantages(next_low.nan_to_num(neginf=0), returns.policy)[1]
        action_terms = luck.gather(1, episodes.next_actions) - (episodes.next_behaviour * luck).sum(1, keepdim=True)
        discounts = episodes.discounts[:, None]
        carry = discounts * returns.traces.gather(1, episodes.next_actions)
        return accumulate(torch.cat([discounts * action_terms, residuals], 1), carry)

    def alpha(self, returns: np.ndarray, controls: np.ndarray, episode: np.ndarray, trust: np.ndarray) -> np.ndarray:
        """The coefficients of the (N, 1 + K) controls, in any shape that broadcasts to theirs.

        `returns` (N,) are measured from the simulator's action values. `trust` is 1 for the action terms.
        """
        return cv.cross_fitted(returns, controls, episode) * trust

    def log_control(self, plain: np.ndarray, corrected: np.ndarray, controls: np.ndarray, alpha: np.ndarray) -> None:
        measured = {
            "alpha": alpha[1:].sum(),
            "alpha_action": alpha[0],
            "correlation": cv.correlation(plain, controls[:, :2].sum(1)),
            "variance_plain": plain.var(),
            "variance_corrected": corrected.var(),
            "variance_ratio": cv.variance_ratio(corrected, plain),
        }
        self.metrics |= {f"control_variate/{name}": value for name, value in measured.items()}

    def make_transfer(self, solver: Solver) -> Transfer:
        return Calibrating(self, solver, self.lows, self.settings) if self.lows else super().make_transfer(solver)

    def simulators(self) -> dict[str, Simulator]:
        return {f"simulator_{number}": simulator for number, simulator in enumerate(self.task.simulators, 1)}

    def prepare(self) -> None:
        if self.task.sources and not self.task.simulators:
            raise InputError(
                "MFMC learns from a simulator, and the task has only sources. Give one as low=, use IW-FQI "
                "(learner=iwfqi) to learn from the sources, or use MC (learner=mc) to do without them."
            )
        if not self.task.simulators:
            warnings.warn("The task has no simulator, so MFMC runs as plain MC.", MftorchWarning, 3)
        super().prepare()

    @property
    def has_cheap_data(self) -> bool:
        return bool(self.task.simulators)
