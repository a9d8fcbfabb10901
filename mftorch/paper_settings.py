"""The options of the papers' own learners and Q-functions. Like settings.py, it imports nothing heavy."""

import math
from dataclasses import dataclass
from numbers import Real

from mftorch.errors import InputError, suggestion
from mftorch.settings import LearnerSettings, Options, checked, option

KERNELS = ("fitted", "reward_only", "acrobot", "dam")
ROLLOUT_POLICIES = ("current", "fixed")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} cannot be '{value}'. {suggestion(str(value), choices)}")


@dataclass
class TableSettings(Options):
    # The value of a pair with no data. None: the mean over its state's other actions, or else over the table.
    unseen: float | None = option(None, -1e18, 1e18, float)


@dataclass
class TreesSettings(Options):
    trees: int = option(50, 1)
    min_split: int = option(2, 2)  # the fewest samples in a node that may be split
    min_leaf: int = option(1, 1)
    min_variance: float = option(0.0, 0)  # a node whose targets' weighted variance is at most this is a leaf
    action_inputs: list[float] | None = None  # one number an action, for a single forest; None: a forest for each

    def __post_init__(self) -> None:
        super().__post_init__()
        if (inputs := self.action_inputs) is not None:
            if isinstance(inputs, str | Real):
                raise InputError(f"action_inputs must be a list with one number an action, not {inputs!r}.")
            self.action_inputs = [checked("action_inputs", value, float, -1e18, 1e18) for value in inputs]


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
    "table": TableSettings,
    "trees": TreesSettings,
}
