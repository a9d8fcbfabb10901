from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pytest

from mftorch.cli.build import build_learner
from mftorch.cli.config import compose
from mftorch.envs import suite, suite_env, suite_task
from mftorch.errors import InputError
from mftorch.experiments.exact import optimum

needs_box2d = pytest.mark.skipif(not (find_spec("Box2D") and find_spec("pygame")), reason="Box2D is not installed")
LANDER = pytest.param("lunar_lander", marks=[needs_box2d, pytest.mark.filterwarnings("ignore:builtin type")])
IDS = {
    "cartpole": "CartPole-v1",
    "acrobot": "Acrobot-v1",
    "mountain_car": "MountainCar-v0",
    "pendulum": "Pendulum-v1",
    "frozen_lake": "FrozenLake-v1",
    "taxi": "Taxi-v4",
    "lunar_lander": "LunarLander-v3",
}
NAMES = [*list(IDS)[:-1], LANDER]


def trajectory(env, actions):
    """A row of the observation and the reward for each step, with a seeded reset after each ending."""
    rows = []
    env.reset(seed=0)
    for number, action in enumerate(actions, 1):
        observation, reward, terminated, truncated, _ = env.step(action)
        rows.append(np.r_[observation, reward])
        if terminated or truncated:
            env.reset(seed=number)
    return np.array(rows)


def some_actions(name, count=60):
    space = gym.make(IDS[name]).action_space
    space.seed(0)
    return [space.sample() for _ in range(count)]


@pytest.mark.parametrize("name", NAMES)
def test_the_real_side_is_gymnasiums_own_whatever_simulators_were_made(name):
    actions = some_actions(name)
    expected = trajectory(gym.make(IDS[name]), actions)
    for task in [suite_task(name, gap) for gap in suite.GAPS]:
        assert np.array_equal(trajectory(task.high.env, actions), expected)
        assert (len(task.sources), len(task.simulators)) == ((1, 0) if name == "lunar_lander" else (0, 1))
    assert np.array_equal(trajectory(suite_env(name, "perfect"), actions), expected)


@pytest.mark.parametrize("name", ["cartpole", "acrobot", "mountain_car", "pendulum", LANDER])
def test_the_large_gap_moves_a_first_step_further_than_the_mild_one(name):
    actions = some_actions(name, 5)
    real, mild, large = (trajectory(suite_env(name, gap), actions)[:, :-1] for gap in ("perfect", "mild", "large"))
    assert 0 < np.abs(mild - real).sum() < np.abs(large - real).sum()


@pytest.mark.parametrize(("name", "last"), [("cartpole", 1), ("acrobot", 2), ("mountain_car", 2)])
def test_reversed_actions_do_what_their_opposites_do(name, last):
    actions = some_actions(name)
    real = trajectory(gym.make(IDS[name]), [last - action for action in actions])
    assert np.allclose(trajectory(suite_env(name, "misleading"), actions), real)


def test_the_misleading_lake_swaps_left_with_right_and_up_with_down():
    actions = some_actions("frozen_lake")
    real = trajectory(gym.make("FrozenLake-v1"), [[2, 3, 0, 1][action] for action in actions])
    assert np.array_equal(trajectory(suite_env("frozen_lake", "misleading"), actions), real)


@pytest.mark.parametrize("name", ["pendulum", "taxi", LANDER])
def test_reversed_rewards_leave_the_states_alone(name):
    actions = some_actions(name)
    real, wrong = trajectory(gym.make(IDS[name]), actions), trajectory(suite_env(name, "misleading"), actions)
    assert np.array_equal(wrong, np.c_[real[:, :-1], -real[:, -1]])


@pytest.mark.parametrize("name", NAMES)
def test_noise_stays_in_the_space_and_ignores_the_actions(name):
    env, actions = suite_env(name, "noise"), some_actions(name)
    assert env.reset(seed=0)[0] in env.observation_space
    assert all(env.step(action)[0] in env.observation_space for action in actions)
    assert np.array_equal(trajectory(env, actions), trajectory(env, actions[::-1]))


@pytest.mark.parametrize("gap", suite.GAPS)
@pytest.mark.parametrize("name", list(IDS)[:-1])
def test_every_simulator_starts_from_a_chosen_state(name, gap):
    task = suite_task(name, gap)
    count = len(task.actions)
    task.simulators[0].check(lambda states: np.full((len(states), count), 1 / count))


def test_taxis_mild_simulator_lacks_one_wall():
    real, mild = (suite_env("taxi", gap).unwrapped for gap in ("perfect", "mild"))
    changed = {(*real.decode(s)[:2], a) for s in real.P for a in real.P[s] if real.P[s][a] != mild.P[s][a]}
    assert changed == {(1, 1, 2), (1, 2, 3)}  # east from one cell, and west from its neighbour


@pytest.mark.parametrize(("name", "best", "at_most"), [("frozen_lake", 0.74, 0.05), ("taxi", 7.93, -1000)])
def test_the_large_simulators_optimum_does_badly_in_the_tables(name, best, at_most):
    assert optimum(suite_task(name, "perfect"), of_simulator=True).score == pytest.approx(best, abs=0.005)
    mild, large = (optimum(suite_task(name, gap), of_simulator=True).score for gap in ("mild", "large"))
    assert large < at_most < mild < best


def test_the_config_names_a_pair():
    task = build_learner(compose(["env=suite", "env.name=pendulum", "env.gap=large", "env.gamma=0.9"]), ".").task
    assert task.actions.values.ravel().tolist() == [-2, -1, 0, 1, 2]
    assert (task.gamma, task.high.env.unwrapped.g, task.simulators[0].env.unwrapped.g) == (0.9, 10, 4)


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(InputError, match="pendulum"):
        suite_task("pendulm", "mild")
    with pytest.raises(InputError, match="large"):
        suite_task("cartpole", "larg")
    monkeypatch.setattr(suite, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install .gymnasium\[box2d\]"):
        suite_task("lunar_lander", "mild")
