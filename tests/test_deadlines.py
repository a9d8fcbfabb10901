import numpy as np
import pytest
from gymnasium import spaces
from worlds import Counted, quick, score

import mftorch


class Invest(Counted):
    """Ten steps, and then a time limit. Action 1 adds one to the capital, and action 0 earns the capital.

    From a capital of 1, investing k times earns (1 + k) (10 - k), which is 30 at best.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, discrete=False, down=False):
        self.tick = -1 if down else 1
        self.observation_space = spaces.MultiDiscrete([31, 31]) if discrete else spaces.Box(0, 30, (2,), float)

    def start(self):
        return np.array([1, 20 * (self.tick < 0)], self.observation_space.dtype)

    def move(self, state, action):
        return np.add(state, [action, self.tick]).clip(0, 30), float(state[0] * (1 - action)), False


@pytest.mark.parametrize(("discrete", "down"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("kind", [mftorch.MFMC, mftorch.IWFQI])
def test_a_time_limit_that_the_observation_shows_is_an_ending(kind, discrete, down, tmp_path):
    env = Invest(discrete, down)
    learner = quick(kind, mftorch.Task(env, Invest(discrete, down)), low_steps=5000).learn(2)
    assert score(env, learner.predict, 1) >= 28
    learner.save(tmp_path / "policy.pt")
    assert mftorch.load(tmp_path / "policy.pt").q_values(env.start()).max() == pytest.approx(25, abs=5)


@pytest.mark.parametrize("kind", [mftorch.FQI, mftorch.MC])
def test_the_real_episodes_alone_show_a_deadline(kind):
    learner = quick(kind, mftorch.Task(Invest()), round_episodes=15).learn(30)
    assert score(Invest(), learner.predict, 1) >= 24
    assert learner.q_values([1, 0]).max() < 45


class Day(Counted):
    """Pays 1 an hour. Episodes are cut after 24 hours, and the hour wraps around."""

    limit, action_space, observation_space = 24, spaces.Discrete(2), spaces.Box(0, 24, (1,), float)

    def start(self):
        return np.zeros(1)

    def move(self, state, action):
        return (state + 1) % 24, 1.0, False


@pytest.mark.parametrize("periodic", [None, {0: 24}])
def test_a_clock_that_wraps_around_is_no_deadline(periodic):
    learner = quick(mftorch.MFMC, mftorch.Task(Day(), Day(), gamma=0.9, periodic=periodic)).learn(2)
    np.testing.assert_allclose(learner.q_values([23.0]), 10, rtol=0.1)
