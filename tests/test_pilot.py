import re

import gymnasium as gym
import numpy as np
import pytest

import mftorch
from mftorch import InputError
from mftorch.estimators.agreement import gap
from mftorch.estimators.allocation import allocate


def test_the_allocation_is_mxmcpys():
    high, low, saving = allocate(0.9, 100, 100)
    assert (high, low, round(saving, 2)) == (82, 1711, 3.58)


@pytest.mark.parametrize(("rho", "cost"), [(0.5, 20), (0.99, 5), (-0.8, 1000), (0.3, 2), (0, 100), (1, 10), (0.9, 0.5)])
def test_the_allocation_is_affordable_and_as_good_as_a_search(rho, cost):
    found, highs = allocate(rho, cost, 500), np.arange(1, 500)
    lows = np.floor((500 - highs) * cost)
    variances = (1 - rho**2) / highs + rho**2 / np.maximum(lows, 1)
    assert found.high + found.low / cost <= 500
    assert found.saving == pytest.approx(max(1, 1 / 500 / variances[lows > highs].min()), rel=0.01)


def test_noise_alone_is_no_gap():
    rng = np.random.default_rng(0)
    means = rng.normal(size=(200, 1))
    draws = [means + rng.normal(size=(200, 9)) for _ in range(100)]
    assert sum(gap(values[:, 0], values[:, 1:]).clear for values in draws) <= 2
    assert all(gap(values[:, 0] + 1, values[:, 1:]).clear for values in draws)


def test_a_simulator_that_is_wrong_in_one_place_follows_and_a_reversed_one_does_not():
    real = np.r_[np.zeros(90), -np.arange(1.0, 11)]
    assert gap(real, np.zeros((100, 8))).follows
    assert not gap(real, -real[:, None].repeat(8, 1)).follows


class Cart(gym.Env):
    """Episodes of 10 steps. The reward is the position, less a `toll` beyond 0.5."""

    metadata = {"observation_names": ["x"]}
    observation_space, action_space = gym.spaces.Box(-9, 9, (1,), np.float64), gym.spaces.Discrete(2)

    def __init__(self, push=0.1, toll=0.0, settable=True, seeded=True, fail_after=np.inf):
        vars(self).update(push=push, toll=toll, settable=settable, seeded=seeded, fail_after=fail_after, steps=0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.seeded else None)
        self.x = np.array(options["state"]) if options and self.settable else self.np_random.uniform(-1, 1, 1)
        self.age = 0
        return self.x, {}

    def step(self, action):
        if self.steps >= self.fail_after:
            raise ConnectionError
        reward, self.steps, self.age = self.x[0] - self.toll * (self.x[0] > 0.5), self.steps + 1, self.age + 1
        self.x = self.x + self.push * (2 * action - 1) + self.np_random.normal(0, 0.02)
        return self.x, reward, False, self.age == 10, {}


def learner(high, low, **options):
    task = mftorch.Task(high, low, gamma=0.5, **options)
    return mftorch.MFMC(task, q=mftorch.Network(steps=0), low_steps=200, iterations=3, calibrate=False, epsilon=1)


def test_a_pilot_tells_simulators_apart_and_training_reuses_its_episodes(tmp_path):
    high, lows = Cart(toll=0.5), [Cart(toll=0.5), Cart(), Cart(toll=0.5, push=-0.1, seeded=False)]
    trained = learner(high, lows)
    exact, free, astray = mftorch.pilot(trained, tmp_path, cost_ratio=100).findings
    assert high.steps == len(trained.target) == 100 and trained.ledger.low_steps == sum(low.steps for low in lows)

    assert exact.repeatable and exact.same_starts and not exact.differences and exact.correlation.low > 0.999
    assert "no difference" in exact.verdict and "makes evaluation cheaper" in exact.verdict
    (toll,) = free.differences
    assert toll.outcome == "reward" and toll.where.endswith("-0.5")
    assert float(re.search(r"where x > ([.0-9]+)", toll.where)[1]) == pytest.approx(0.5, abs=0.05)
    assert free.split == allocate(free.correlation.estimate, 100, 100) and "Train with it" in free.verdict
    assert not astray.repeatable and not astray.same_starts and "does not follow the real next x" in astray.verdict

    summary = mftorch.resume(tmp_path, trained.task, episodes=12, progress=False)
    assert summary["target_samples"] == high.steps == 120
    assert np.array_equal(mftorch.load(tmp_path).target.states[:100], trained.target.states)


def test_a_pilot_maps_states_and_keeps_to_a_budget_of_steps():
    high = gym.wrappers.TransformObservation(Cart(), lambda x: 2 * x, Cart.observation_space)
    result = mftorch.pilot(learner(high, Cart(), state_map=lambda x: x / 2), steps=53)
    assert (result.episodes, result.steps, high.unwrapped.steps) == (6, 53, 53)
    assert not result.findings[0].differences and result.findings[0].correlation.estimate == pytest.approx(1)


@pytest.mark.parametrize(
    ("low", "options", "message"),
    [
        (Cart(), {"state_map": lambda x: [1, 2]}, "state_map did not return"),
        ("CartPole-v1", {}, "observation space"),
        (None, {}, "both high= and low="),
    ],
)
def test_a_faulty_pair_costs_no_expensive_step(low, options, message):
    high = Cart()
    with pytest.raises(InputError, match=message):
        mftorch.pilot(learner(high, low, **options))
    assert high.steps == 0


def test_a_crash_loses_no_step(tmp_path):
    with pytest.raises(ConnectionError):
        mftorch.pilot(learner(Cart(fail_after=25), Cart()), tmp_path)
    assert len(mftorch.load(tmp_path).target) == 25
