import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from worlds import LEARNERS, Counted, Line, line_task, logs, quick

import mftorch
from mftorch import InputError, Task


class Bandit(Counted):
    """Fresh observations at each step, and a reward that `pays` gives."""

    def __init__(self, observations, actions, pays):
        self.observation_space, self.action_space, self.pays = observations, actions, pays

    def start(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def move(self, state, action):
        return self.start(), float(self.pays(state, action)), False


@pytest.mark.parametrize("kind", LEARNERS)
def test_labels_that_do_not_start_at_zero(kind, tmp_path):
    def make():
        return Bandit(spaces.Discrete(4, start=10), spaces.Discrete(3, start=-1), lambda _, action: action == -1)

    source = mftorch.Rollout(make, steps=200)
    learner = quick(kind, Task(make, make, [source], gamma=0.5), round_episodes=8).learn(episodes=8)
    learner.save(tmp_path / "policy.pt")
    for policy in (learner, mftorch.load(tmp_path / "policy.pt")):
        assert policy.predict([10, 11, 12, 13]).tolist() == [-1] * 4
        assert policy.predict(12) == -1 and policy.q_values(12).shape == (3,)
    with pytest.raises(InputError, match="from 10 to 13"):
        learner.predict(0)


def nested():
    parts = {"level": spaces.Box(-1, 1, (2,)), "mode": spaces.Discrete(2, start=5)}
    return Bandit(spaces.Dict(parts), spaces.Discrete(2), lambda state, action: action == state["mode"] - 5)


def test_dict_observations_are_encoded_by_key():
    rows = logs(nested(), 40)
    columns = [
        {key: [row[key] for row in part] for key in ("mode", "level")}
        for part in (rows.observations, rows.next_observations)
    ]
    reordered = mftorch.Transitions(columns[0], rows.actions, rows.rewards, columns[1], rows.terminated)
    task = Task(nested, sources={"rows": rows, "columns": reordered}, gamma=0.5)
    np.testing.assert_array_equal(task.sources["rows"].states, task.sources["columns"].states)
    learner = quick(mftorch.IWFQI, task, round_episodes=8).learn(episodes=8)
    assert learner.predict({"mode": [5, 6], "level": np.zeros((2, 2))}).tolist() == [0, 1]


def test_a_missing_key_is_named_before_any_step():
    plant, level = nested(), {"level": np.zeros((3, 2))}
    with pytest.raises(InputError, match=r"source_1.*lack the key 'mode'"):
        Task(plant, sources=[mftorch.Transitions(level, [0] * 3, [0] * 3, level, [0] * 3)])
    with pytest.raises(InputError, match=r"lacks the keys \['mode'\]"):
        Task(plant, Bandit(spaces.Dict(level=spaces.Box(-1, 1, (2,))), spaces.Discrete(2), None))
    assert plant.steps == 0


def test_tuple_observations_and_a_grid_of_continuous_actions():
    observations = spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)])
    plant = Bandit(observations, spaces.Box(-2, 2, (1,)), lambda state, action: -abs(action[0] - 2 * state[0]))
    learner = quick(mftorch.FQI, Task(plant, action_levels=3, gamma=0.0), round_episodes=20).learn(episodes=20)
    assert learner.predict((1, np.array([0, 1]))).tolist() == [2.0]
    assert learner.predict([(0, [0, 1]), (1, [1, 1])]).tolist() == [[0.0], [2.0]]


def test_levels_that_differ_in_the_ninth_digit_stay_distinct():
    class Large(Bandit):
        def start(self):
            return np.array([1e8 + self.np_random.integers(2)])

    plant = Large(
        spaces.Box(0, 2e8, (1,), np.float64), spaces.Discrete(2), lambda state, action: action == state[0] - 1e8
    )
    learner = quick(mftorch.FQI, Task(plant, gamma=0.5)).learn(episodes=4)
    assert learner.predict([[1e8], [1e8 + 1]]).tolist() == [0, 1]


@pytest.mark.parametrize("kind", LEARNERS)
def test_one_instance_that_cannot_be_copied_keeps_an_exact_budget(kind, tmp_path):
    class Rig(Line):
        def __reduce_ex__(self, protocol):
            raise TypeError("the rig cannot be copied")

    only = [rig := Rig()]
    summary = mftorch.run(quick(kind, line_task(high=only.pop)), tmp_path, steps=103, eval_episodes=2, progress=False)
    assert (summary["high_steps"], summary["high_episodes"], summary["eval_steps"]) == (103, 11, 20)
    assert rig.steps == 123


def test_a_budget_in_seconds_is_not_overrun(monkeypatch):
    plant = Line()
    monkeypatch.setattr("mftorch.tasks.experience.time.perf_counter", lambda: 60.0 * plant.steps)
    learner = quick(mftorch.MC, Task(plant, gamma=0.5)).learn(seconds=1000)
    assert (plant.steps, learner.ledger.high_seconds) == (16, 960)


def test_a_reused_observation_array_is_copied():
    class Reusing(Line):
        shared = np.zeros(1)

        def observe(self, x):
            self.shared[:] = x
            return self.shared

    samples = quick(mftorch.MC, Task(Reusing(noise=0, push=0.001), gamma=0.5)).learn(episodes=1).target
    assert np.abs(samples.next_states - samples.states) == pytest.approx(0.001)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda plant: Task(plant, "CartPole-v1"), r"observation space Box of shape \(4,\).*state_map"),
        (lambda plant: Task(plant, Bandit(plant.observation_space, spaces.Discrete(3), None)), "action space"),
        (lambda plant: Task(plant, plant), "high-fidelity environment itself"),
        (lambda plant: mftorch.RBT(Task("Pendulum-v1")), "action_levels"),
        (lambda plant: Task(Bandit(spaces.Discrete(2), spaces.Box(-np.inf, 1), None)), "no bounds"),
        (lambda plant: Task(Bandit(spaces.Discrete(2), spaces.Box(0, 1, (21,)), None)), "the limit is 20"),
        (lambda plant: mftorch.MFMC(Task(plant, Line()), solver="ppo").learn(1), "cannot learn a list of actions"),
        (lambda plant: mftorch.MFMC(Task(plant, Line()), solver="table").learn(1), "not all discrete"),
        (lambda plant: mftorch.MFMC(Task(plant, Line()), solver="fited"), "Did you mean 'fitted'"),
        (lambda plant: mftorch.MFMC(Task(plant, sources=[logs(Line(), 9)])).learn(1), "only sources"),
        (lambda plant: mftorch.PaperIWFQI(Task(plant, Line())).learn(1), "only simulators"),
        (lambda plant: Task("CartPol-v1"), "Cannot make high 'CartPol-v1'"),
        (lambda plant: Task(plant, gamma=1.5), "gamma must be a number from 0 to 1"),
        (lambda plant: Task(plant, sources=["absent.csv"]), "absent.csv"),
        (lambda plant: Task(Bandit(spaces.Discrete(2), spaces.Discrete(10**9), None)), "the limit is 512"),
        (lambda plant: Task(Bandit(spaces.Discrete(10**9), spaces.Discrete(2), None)), "the limit is"),
        (lambda plant: Task(Bandit(spaces.Box(0, 1, (10**5,)), spaces.Discrete(2), None)), "the limit is"),
        (lambda plant: mftorch.MC(Task(plant), epsilno=0.1), "Did you mean 'epsilon'"),
        (lambda plant: mftorch.MC(Task(plant), device="gpu"), "cpu, cuda or auto"),
        (lambda plant: mftorch.MC(Task(plant)).learn(), "Give a budget"),
        (lambda plant: mftorch.MC(Task(plant)).predict([0.0]), "not been trained"),
        (lambda plant: mftorch.MC(Task(plant), mftorch.Network(lambda: None)), r"network\(1\) must make"),
        (lambda plant: mftorch.MFMC(Task(plant, Line(), state_map=lambda _: [1, 2])).learn(1), "state_map did not"),
    ],
)
def test_bad_input_is_named_before_any_step(make, message):
    plant = Line()
    with pytest.raises(InputError, match=message):
        make(plant)
    assert plant.steps == 0


def test_a_nan_reward_is_named_by_step_and_the_steps_before_it_are_kept():
    plant = Line()
    learner = quick(
        mftorch.FQI, Task(gym.wrappers.TransformReward(plant, lambda r: np.nan if plant.steps == 14 else r))
    )
    with pytest.raises(InputError, match="reward nan at step 14"):
        learner.learn(episodes=3)
    assert learner.target.last.nonzero()[0].tolist() == [9, 12]


def test_an_endless_episode_is_cut(monkeypatch):
    monkeypatch.setattr("mftorch.tasks.system.ENDLESS", 60)
    plant, simulator = Line(), Line()
    plant.limit = simulator.limit = np.inf
    with pytest.warns(mftorch.MftorchWarning, match="did not end an episode"):
        quick(mftorch.MFMC, Task(plant, simulator, gamma=0.5)).learn(episodes=1)
    assert plant.steps == 60


@pytest.mark.parametrize("name", ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1", "Taxi-v4"])
def test_skipping_resets_changes_no_step_and_a_wrapper_still_sees_each(name):
    class Watching(gym.Wrapper):
        resets = 0

        def reset(self, **options):
            self.resets += 1
            return super().reset(**options)

    task = Task(name, [name, watched := Watching(gym.make(name))], action_levels=3 if "Pend" in name else None)
    rng = np.random.default_rng(0)
    played = task.high.episodes(lambda _: np.ones((1, len(task.actions))), 3, rng)
    for simulator in task.simulators:
        repeated = simulator.sample(played.states, played.actions, rng)
        np.testing.assert_allclose(repeated.next_states, played.next_states, atol=1e-4)
        np.testing.assert_allclose(repeated.rewards, played.rewards, atol=1e-4)
        np.testing.assert_array_equal(repeated.terminated, played.terminated)
    assert watched.resets == len(played)


@pytest.mark.parametrize("size", [3, 300])
@pytest.mark.parametrize("wrong", [np.nan, -np.inf, 1e300])
def test_one_observation_is_checked_like_a_batch(size, wrong):
    codec = Task(observation_space=spaces.Box(-1, 1, (size,)), action_space=spaces.Discrete(2)).observations
    with pytest.raises(InputError, match=r"at index \[1\]"):
        codec.encode(np.r_[0, wrong, np.zeros(size - 2)])


@pytest.mark.parametrize("wrapper", [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward])
def test_a_wrapper_whose_statistics_drift_is_refused_by_name(wrapper):
    for parts in ((gym.wrappers.TimeLimit(wrapper(Line()), 5),), (Line(), wrapper(Line()))):
        with pytest.raises(InputError, match=wrapper.__name__):
            Task(*parts)


def test_a_long_episode_is_scored_to_its_own_end():
    year = Bandit(spaces.Discrete(1), spaces.Discrete(2), lambda *_: 1)
    year.limit, year.start = 12_000, int
    assert mftorch.FQI(Task(year)).learn(steps=10).evaluate(1) == [12_000]


@pytest.mark.parametrize(
    ("space", "levels"),
    [
        (spaces.Box(0, 5, (1,), np.int64), 3),
        (spaces.MultiDiscrete([2, 2], np.int32), None),
        (spaces.Box(0, 1, (1,), np.float32), np.int64(3)),
    ],
)
def test_actions_lie_in_their_space_also_after_loading(space, levels, tmp_path):
    learner = mftorch.FQI(Task(Bandit(spaces.Discrete(2), space, lambda _, a: a.sum()), action_levels=levels)).learn(4)
    learner.save(tmp_path / "policy.pt")
    best = mftorch.load(tmp_path / "policy.pt").predict(0)
    assert space.contains(best) and (best == (space.nvec - 1 if levels is None else space.high)).all()
    assert len(learner.observe(mftorch.Transitions([0], [best], [1.0], [1], [0])).target) == 41


@pytest.mark.parametrize("reset", [lambda self: np.zeros(1), lambda self, **_: np.zeros(1)])
def test_a_reset_of_the_old_gym_is_named(reset):
    with pytest.raises(InputError, match="reset"):
        mftorch.FQI(Task(type("Old", (Line,), {"reset": reset})())).learn(1)


def test_learning_works_inside_inference_mode():
    with torch.inference_mode():
        assert Line().solved_by(quick(mftorch.MFMC, line_task()).fit())


def test_the_limit_on_rows_holds_for_a_rollout():
    with pytest.raises(InputError, match="the limit is 5,000,000"):
        Task(Line(), sources=[mftorch.Rollout(Line, steps=5_000_001)])
