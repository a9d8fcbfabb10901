"""A day of a patient with type 1 diabetes on an insulin pump, and a basal-bolus rule. A benchmark, not medical advice.

Glucose follows Bergman's minimal model, behind two compartments each for the insulin and the gut, as in Hovorka's. The
patients are invented. The cost is Kovatchev's risk index.
"""

from math import log
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

MOST_UNITS, LOWEST = 8.0, 70.0  # of insulin a step; mg/dL
_STEPS, _MINUTES, _SUBSTEPS = 96, 15, 3
_FASTING, _UPTAKE = 120.0, 0.0025  # mg/dL on the basal rate; the share of glucose used a minute without insulin
# Each meal's first and last step, least and most grams, and chance.
_MEALS = ((4, 12, 30, 60, 1.0), (22, 30, 40, 80, 1.0), (35, 42, 10, 30, 0.5), (48, 58, 40, 80, 1.0))


class Patient(NamedTuple):
    """The defaults are the population's average."""

    sensitivity: float = 0.36  # the share of glucose used a minute, for each unit of insulin a minute
    production: float = 1.35  # by the liver, in mg/dL a minute
    insulin_minutes: float = 50.0  # in each compartment
    gut_minutes: float = 40.0
    volume: float = 240.0  # dL

    @property
    def basal(self) -> float:
        """The units a step that hold the fasting level."""
        return _MINUTES * (self.production / _FASTING - _UPTAKE) / self.sensitivity


AVERAGE, REAL = Patient(), Patient(0.50, 1.5, 42, 50, 210)
OTHERS = (
    Patient(0.26, 1.4, 55, 38, 280),
    Patient(0.38, 1.1, 60, 48, 230),
    Patient(0.45, 1.6, 46, 42, 220),
    Patient(0.62, 1.3, 40, 56, 190),
)


def risk(glucose: float) -> float:
    return 10 * (1.509 * (log(glucose) ** 1.084 - 5.381)) ** 2


class Glucose(gym.Env):
    """The action is the units of insulin for the next quarter of an hour, and the day starts at six.

    A meal is announced as it starts, miscounted by about 15%. The sensitivity varies by about 8% from day to day.
    With `pump=-1`, insulin above the basal rate acts with the wrong sign.
    """

    metadata = {"observation_names": ["glucose", "carbohydrates"]}

    def __init__(self, patient: Patient = AVERAGE, pump: float = 1.0):
        self.patient, self.pump = patient, pump
        self.action_space = gym.spaces.Box(0, MOST_UNITS, (1,))
        self.observation_space = gym.spaces.Box(np.float32([0, 0]), np.float32([600, 150]))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        random, self.meals = self.np_random, {}
        for first, last, least, most, chance in _MEALS:
            if random.random() < chance:
                grams = random.uniform(least, most)
                self.meals[int(random.integers(first, last + 1))] = grams, grams * random.lognormal(0, 0.15)
        self.sensitivity = self.patient.sensitivity * random.lognormal(0, 0.08)
        self.state = (random.uniform(100, 160), *[self.patient.basal / _MINUTES] * 3, 0.0, 0.0)
        self.drift, self.steps = random.normal(0, 4), 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        patient, minutes = self.patient, _MINUTES / _SUBSTEPS
        units = min(max(float(action[0]), 0.0), MOST_UNITS)
        infusion = (patient.basal + self.pump * (units - patient.basal)) / _MINUTES
        eating = self.meals.get(self.steps, (0.0, 0.0))[0] * 1000 / patient.volume / _MINUTES
        insulin_share, gut_share = minutes / patient.insulin_minutes, minutes / patient.gut_minutes
        glucose, skin, plasma, active, stomach, gut = self.state
        for _ in range(_SUBSTEPS):
            glucose += minutes * (patient.production + gut - (_UPTAKE + self.sensitivity * active) * glucose)
            glucose = min(max(glucose, 10.0), 600.0)
            active += insulin_share * (plasma - active)
            plasma += insulin_share * (skin - plasma)
            skin += insulin_share * (infusion - skin)
            gut += gut_share * (stomach - gut)
            stomach += gut_share * (eating - stomach)
        self.state, self.steps = (glucose, skin, plasma, active, stomach, gut), self.steps + 1
        self.drift = 0.6 * self.drift + self.np_random.normal(0, 3.2)
        return self._observe(), -risk(glucose), False, self.steps >= _STEPS, {}

    def _observe(self) -> np.ndarray:
        announced = self.meals.get(self.steps, (0.0, 0.0))[1]
        return np.float32([min(max(self.state[0] + self.drift, 0), 600), min(announced, 150)])


def high_enough(observation: np.ndarray) -> bool:
    return bool(observation[0] > LOWEST)


class BasalBolus:
    """A basal rate that stops when glucose is low, a bolus for each meal, and corrections less the insulin on board."""

    # The best mean return that an evolution strategy found on 2,000 real days, with the sensor never under 71 mg/dL.
    BASAL, GRAMS_A_UNIT, FALL_A_UNIT, TARGET, SUSPEND = 0.314, 13.9, 38.0, 93.4, 90.0
    _KEPT = 0.9  # of the insulin on board, each step

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.on_board = 0.0

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        glucose, grams = map(float, observation)
        correction = max((glucose - self.TARGET) / self.FALL_A_UNIT - self.on_board, 0.0)
        basal = self.BASAL if glucose > self.SUSPEND else 0.0
        bolus = min(grams / self.GRAMS_A_UNIT + correction, MOST_UNITS - basal)
        self.on_board = self._KEPT * (self.on_board + bolus)
        return np.float32([basal + bolus])
