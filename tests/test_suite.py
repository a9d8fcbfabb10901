from importlib import import_module
from importlib.util import find_spec
from math import inf
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from mftorch.cli.build import build_learner
from mftorch.cli.config import compose
from mftorch.envs import suite, suite_env, suite_task
from mftorch.errors import InputError
from mftorch.experiments.evaluation.exact import optimum
from mftorch.tasks.domain import Domain
from mftorch.tasks.probe import probe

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
        assert (len(task.sources), len(task.simulators)) == (0, 1)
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
    assert probe(task.simulators[0], Domain(task).uniform, 100).settable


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
    with pytest.raises(InputError, match=r"pip install .\.\[box2d\]"):
        suite_task("lunar_lander", "mild")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return lambda name: import_module(f"scripts.learning.{name}")


def test_episodes_side_by_side_score_as_one_at_a_time_do(script):
    rule, env, total = script("rule"), gym.make("CartPole-v1"), 0
    for start in np.random.default_rng([3, rule.EPISODES]).integers(2**31, size=rule.EPISODES):
        observation, ended = env.reset(seed=int(start))[0], False
        while not ended:
            observation, reward, ended, _, _ = env.step(int(observation[2] > 0))
            total += reward
    assert rule.score("cartpole", lambda seen: (seen[:, 2] > 0).astype(int), 3) == total / rule.EPISODES


def test_scores_of_policies_that_never_arrive(script):
    rule = script("rule")

    def first(seen):
        return np.zeros(len(seen), int)

    assert rule.score("taxi", first, 0) == pytest.approx(-200)
    assert rule.score("mountain_car", first, 0) == -200
    assert rule.score("mountain_car", first, 0, floor=-50) == -51
    assert rule.bar("frozen_lake") == pytest.approx(0.1 * 0.014 + 0.9 * 0.740, abs=0.001)


def test_capped_runs_give_bounds(script):
    statistics = script("summaries")
    known = statistics.median_steps([(100, True), (300, True), (2000, False)])
    capped = statistics.median_steps([(100, True), (6000, False), (6000, False)])
    none = statistics.median_steps([(0, True)])
    assert (known, capped) == ((300, 300), (6000, inf))
    ratios = [known / capped, capped / known, capped / capped, none / none, none / capped, known / none]
    assert [f"{ratio:g}" for ratio in ratios] == ["< 0.05", "> 20", "unknown", "1", "0", "infinite"]


def test_differences_pair_by_seed(script):
    change = script("summaries").difference({1: 5.0, 2: 9.0, 3: 100.0}, {2: 6.0, 1: 4.0, 4: 0.0}, scale=2)
    assert change == pytest.approx((1, 1 - 12.706 / 2, 1 + 12.706 / 2), abs=0.001)


def test_the_benchmark_keeps_its_runs_and_repeats_failed_ones(script, tmp_path):
    runs, path = script("runs"), tmp_path / "runs.jsonl"
    run = runs.Run("suite/frozen_lake/perfect", "mc", (20, 30), "steps")
    broken = runs.Run("suite/frozen_lake/perfect", "mc", (30,), "steps", (("epsilon", 2),))
    runs.Store(path).add(runs.perform(run, 0, tmp_path, tmp_path))
    path.write_text(path.read_text() + '\n{"key": "cut sho')
    runs.Store(path).add(runs.perform(broken, 0, tmp_path, tmp_path))

    store = runs.Store(path)
    assert [steps for steps, _ in store.get(run, 0).curve] == [20, 30]
    assert "epsilon" in store.outcomes[broken.key, 0].error
    results = script("sections").Results(store, tmp_path, 0, 2)
    assert script("benchmark").missing([run, broken], results) == [(broken, 0), (run, 1), (broken, 1)]
