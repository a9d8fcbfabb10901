"""What the learning benchmark runs: its tasks, budgets and numbers of seeds."""

from typing import NamedTuple

PAPER_SEEDS, SEEDS = 20, 10  # SEEDS is for every run but the papers' rows themselves
LAKE_SEEDS = 20  # for FrozenLake's paired tests: its runs are quick, and its returns vary widely
LABELS = {"iwfqi": "IW-FQI", "mfmc": "MFMC"}


class Paper(NamedTuple):
    name: str
    learner: str
    task: str
    episodes: int
    published: str
    optimum: float


PAPERS = [
    Paper("puddle, 10 episodes", "iwfqi", "puddle", 10, "-24.0", -18.1),
    Paper("puddle with shared dynamics, 10 episodes", "iwfqi", "puddle_shared", 10, "-23.5", -17.8),
    Paper("acrobot, 10 episodes", "iwfqi", "acrobot", 10, "-48.6", -36.1),
    Paper("dam, 1 year", "iwfqi", "dam", 1, "-972", -564),
    Paper("dam, 10 years", "iwfqi", "dam", 10, "-847", -564),
    Paper("puddle, 5 episodes", "mfmc", "puddle", 5, "", -18.1),
    Paper("puddle with a drift, 5 episodes", "mfmc", "puddle_drift", 5, "", -19.5),
    Paper("synthetic +3 dB, 250 episodes", "mfmc", "synthetic/3", 250, "0.724 after 10,000", 0.773),
    Paper("synthetic -3 dB, 250 episodes", "mfmc", "synthetic/-3", 250, "0.665 after 10,000", 0.773),
    Paper("NAS ImageNet16-120, 500 episodes", "mfmc", "nas", 500, "39.56 after 10,000", 42.14),
]
OFFLINE = {"puddle": 10, "acrobot": 10, "dam": 1}  # the episodes with which d3rlpy's learners are set beside IW-FQI

SUITE_CAPS = {
    "cartpole": 2000,
    "acrobot": 2000,
    "pendulum": 2000,
    "frozen_lake": 2000,
    "mountain_car": 2000,
    "taxi": 4000,
    "lunar_lander": 4000,
}
SUITE_LOW_STEPS = 20_000  # what a slow simulator affords

MARGIN = -0.05  # of the range from random to best
HARM_STEPS = {"cartpole": 150, "pendulum": 400, "frozen_lake": 1000}
PERFECT_STEPS = {"cartpole": 100, "pendulum": 200, "frozen_lake": 300}
MIXED_STEPS = {"pendulum": 200, "frozen_lake": 200}
MIXED = ("misleading", "noise", "mild", "noise", "misleading", "noise")

# A budget is in episodes for a row of PAPERS, and otherwise in steps. The last task of each learner is the one that
# was named, before the final runs, as the place where its weights or its control variate must matter.
ABLATION_TASKS = {
    "iwfqi": [("puddle", 10), ("dam", 1), (f"suite/frozen_lake/{'+'.join(MIXED)}", 200)],
    "mfmc": [("puddle", 5), ("synthetic/-3", 250), ("suite/frozen_lake/mild", 200)],
}
ABLATIONS: dict[str, dict[str, dict[str, bool]]] = {
    "iwfqi": {
        "every weight 1": {"weigh": False},
        "no correction": {"correct": False},
        "neither (pooled)": {"weigh": False, "correct": False},
    },
    "mfmc": {"alpha 0": {"control_variate": False}, "calibrated simulator alone": {"returns": False}},
}

# The task with all of its simulators, with each alone, and the budget
SEVERAL = [
    ("puddle/1+2+3", ["puddle", "puddle/2", "puddle/3"], 5, "episodes"),
    ("suite/pendulum/mild+large", ["suite/pendulum/mild", "suite/pendulum/large"], 200, "steps"),
]

QUICK_SEEDS = 2
QUICK = {
    "papers": ["puddle, ", "acrobot", "dam, 1 year", "-3 dB"],
    "suite": ["large"],
    "harm": ["pendulum, misleading", "frozen_lake, noise"],
}
