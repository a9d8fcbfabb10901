"""The options of the papers' own learners. Like mftorch.settings, it imports nothing heavy."""

import math
from dataclasses import dataclass

from mftorch.settings import LearnerSettings, Options, option, require_choice

KERNELS = ("fitted", "reward_only", "acrobot", "dam")
ROLLOUT_POLICIES = ("current", "fixed")


@dataclass
class MCRLSettings(LearnerSettings):
    round_episodes: int = option(50, 1)  # episodes between log entries; the table changes after every episode


@dataclass
class MFMCRLSettings(MCRLSettings):
    low_returns: int = option(10, 0)  # the paper's m: new simulator returns for each pair that an episode visits
    rollout_policy: str = "current"  # or fixed, whose greedy action is always the first

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("rollout_policy", self.rollout_policy, ROLLOUT_POLICIES)


@dataclass
class PaperIWFQISettings(LearnerSettings):
    kernels: str = "fitted"  # one of KERNELS; it also says which state columns are weighed
    ideal: bool = False  # weigh with the environments' true means in place of Gaussian processes
    reward_noise: float = option(0.1, 1e-12)  # the noise variances in the weights
    state_noise: float = option(0.2, 1e-12)
    max_weight: float = option(1000.0, 1, math.inf)  # for each estimated factor
    gp_rows: int = option(4000, 1)  # the target's Gaussian processes see this many of its latest samples

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("kernels", self.kernels, KERNELS)


@dataclass
class RBTSettings(LearnerSettings):
    draws: int = option(500, 1)  # source samples drawn for each fit
    bandwidth: float = option(0.1, 1e-12)  # of the kernel exp(-d**2 / bandwidth), in the task's own units
    mass: float = option(0.8, 0, 1)  # the share of the kernel's weight over which distances are averaged


CONFIGS: dict[str, type[Options]] = {
    "mcrl": MCRLSettings,
    "mfmcrl": MFMCRLSettings,
    "paper_fqi": LearnerSettings,
    "paper_iwfqi": PaperIWFQISettings,
    "rbt": RBTSettings,
    "sdt": LearnerSettings,
}
