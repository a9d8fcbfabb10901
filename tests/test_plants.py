"""A controller, limits, a limit on the actions' change, and a history."""

import warnings
from collections import deque
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import mftorch
from mftorch.data.samples import Samples
from mftorch.estimators.bayesian_linear import posterior
from mftorch.estimators.memory import memory_length
from mftorch.models.q.actor import Actor
from mftorch.solvers.departure import Shares, Trials
from mftorch.solvers.loop_policy import LoopPolicy
from mftorch.solvers.operating import Operating
from mftorch.solvers.shield import Shield
from mftorch.tasks.loop import Running
from mftorch.transfer import effects
from mftorch.transfer.effects import loss_ratio
from mftorch.transfer.looping import SHARE, TRIED
from mftorch.worlds.replayed import ReplayedWorld

pytestmark = [pytest.mark.usefixtures("quick_loops"), pytest.mark.filterwarnings("ignore:.*(Try history|set aside)")]


class Tank(gym.Env):
    """The level should be 6. The pump acts after `delay` steps."""

    observation_space = spaces.Box(-20, 30, (1,), np.float64)

    def __init__(self, gain=1.0, delay=0, action_space=None):
        self.gain, self.delay, self.action_space = gain, delay, action_space or spaces.Box(0, 2, (1,), np.float32)
        self.sent, self.levels = [], []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.pipe = self.np_random.uniform(2, 5), deque([0.5] * self.delay)
        return np.array([self.level]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.sent.append(float(np.ravel(action)[0]))
        self.pipe.append(self.sent[-1])
        self.level = 0.85 * self.level + self.gain * self.pipe.popleft() + self.np_random.normal(0, 0.03)
        self.levels.append(self.level)
        return np.array([self.level]), -abs(self.level - 6), False, False, {}


class PI:
    """Far too slow."""

    def reset(self):
        self.integral = 0.5

    def __call__(self, observation):
        self.integral += 0.01 * (6 - observation[0])
        return self.integral + 0.05 * (6 - observation[0])


def proportional(observation):
    return 0.7 + 0.05 * (6 - observation[0])


def task_of(plant=None, low=Tank, **options):
    return mftorch.Task(high=plant or Tank(), low=low, horizon=20, **options)


def learner_of(task, kind=mftorch.MFMC):
    return kind(task, **({"low_steps": 3000} if hasattr(kind.Settings, "low_steps") else {}))


def episode(plant, policy, seed):
    observation, total = plant.reset(seed=seed)[0], 0.0
    getattr(policy, "reset", bool)()
    for _ in range(20):
        observation, reward, *_ = plant.step(policy(observation))
        total += reward
    return total


def mean_score(plant, policy):
    return np.mean([episode(plant, policy, seed) for seed in range(10)])


def clipped(controller):
    def act(observation):
        return np.float32([controller(observation)]).clip(0, 2)

    act.reset = getattr(controller, "reset", bool)
    return act


def through_onnx(path, controller=None, noise=None):
    session, names = pytest.importorskip("onnxruntime").InferenceSession(path), {}

    def act(observation):
        inputs = names | {"observations": [observation]} | ({} if noise is None else {"noise": [[noise]]})
        inputs |= {"controller": [[controller(observation)]]} if controller else {}
        actions, names["memory"] = session.run(None, inputs)
        return actions[0]

    def reset():
        names["memory"] = np.zeros((1, session.get_inputs()[1].shape[1]))
        getattr(controller, "reset", bool)()

    act.reset = reset
    return act


def test_a_view_holds_the_past_by_hand():
    loop = task_of(controller=lambda observation: observation[0] / 10, history=2).loop
    running, lane = Running(loop), np.arange(1)
    view = running.start(lane, np.array([[3.0]]))
    assert view.tolist() == [[3, 0, 0, 0.3, 0.3, 0, 0.3]]
    view = running.advance(lane, view, np.array([[1.5]]), np.array([[4.0]]))
    assert view.tolist() == [[4, -1, -1, 1.5, 0.3, 1, 0.4]]
    view = running.advance(lane, view, np.array([[0.25]]), np.array([[30.0]]))
    assert view.tolist() == [[30, -26, -27, 0.25, 1.5, 1, 2]]
    coordinates, unit = np.linspace(-1, 1, 7)[:, None], np.array([0.3])
    assert np.allclose(loop.coordinates(loop.corrections(coordinates, unit), unit), coordinates)


def test_the_posterior_is_that_of_the_textbook_and_covers_the_truth():
    rng, covered = np.random.default_rng(0), []
    for _ in range(60):
        features, truth = rng.normal(size=(200, 3)), rng.normal(0, 3, 3)
        outputs = features @ truth + rng.normal(0, 0.5, 200)
        found = posterior(features, outputs, np.zeros(3, int), np.full(3, 100.0), robust=False)
        assert np.allclose(found.mean, np.linalg.lstsq(features, outputs)[0], atol=1e-3)
        covered += list(np.abs(found.mean - truth) < 1.96 * np.linalg.norm(found.root, axis=1))
    assert 0.9 < np.mean(covered) < 0.995


@pytest.mark.parametrize(("env", "length"), [(Tank(delay=3), 3), (Tank(delay=7), 7), (Tank(), 0), ("Pendulum-v1", 0)])
def test_a_delay_is_named_and_a_curve_is_not_taken_for_one(env, length):
    task = mftorch.Task(high=env, horizon=60)
    steps = task.high.episodes(lambda states: task.actions.uniform(1), 25, np.random.default_rng(0))
    assert memory_length(steps, task.layout, task.actions) == length


def test_a_run_without_history_is_told_of_the_delay():
    task = mftorch.Task(high=Tank(delay=3), low=lambda: Tank(delay=3), horizon=20, action_levels=3)
    with pytest.warns(mftorch.MftorchWarning, match="Try history=3"):
        learner_of(task).prepare()


def _shared_state():
    total = [0.0]

    def controller(observation):
        total[0] += 0.01
        return total[0]

    return controller


@pytest.mark.parametrize("low", [Tank, None])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"controller": lambda observation: observation[3]}, "controller raised IndexError"),
        ({"controller": lambda observation: [1, 2]}, "must return one action"),
        ({"controller": lambda observation: np.nan}, "Found nan"),
        ({"controller": _shared_state()}, "has a reset"),
        ({"controller": PI, "safe": lambda observation: observation["level"]}, "safe raised IndexError"),
        ({"controller": PI, "safe": lambda observation: [True, False]}, "one true or false"),
        ({"controller": PI, "safe": lambda observation: 8 - observation[0]}, "one true or false"),
        ({"safe": lambda observation: None}, "must be true or false"),
    ],
)
def test_a_faulty_controller_or_safe_costs_no_real_step(options, message, low):
    with pytest.raises(mftorch.InputError, match=message):
        learner_of(task_of(plant := Tank(), low, **options), mftorch.MFMC if low else mftorch.FQI).learn(episodes=1)
    assert not plant.sent


def test_bad_options_are_named():
    for options, message in [
        ({"history": -1}, "history must be"),
        ({"max_action_change": [1, 1]}, "one positive number"),
        ({"max_action_change": 0.5, "action_levels": 3}, "could never be reached"),
        ({"safe": 7}, "safe must be a function"),
        ({"history": 2, "state_map": lambda observation: observation}, "cannot go with a state_map"),
    ]:
        with pytest.raises(mftorch.InputError, match=message):
            task_of(**options)
    with pytest.raises(mftorch.InputError, match="cannot heed controller"):
        mftorch.PaperFQI(task_of(controller=PI, action_levels=3))


def test_it_starts_from_the_controller_beats_it_and_keeps_every_limit(tmp_path):
    options = {"controller": PI(), "safe": lambda observation: observation[0] < 7.5, "history": 3}
    task = task_of(plant := Tank(0.9, 2), lambda: Tank(1.1, 1), **options, max_action_change=0.08)
    learner = learner_of(task, mftorch.IWFQI).learn(episodes=1)
    pi = PI()
    pi.reset()
    assert np.abs(learner.target.actions[:, 0] - [pi(state) for state in learner.target.states]).max() < 0.1
    learner.learn(episodes=3).save(tmp_path / "early.pt")
    agent = learner.learn(episodes=2).agent()
    assert max(plant.levels) < 7.5 and learner.history[-1]["safety/violations"] == 0
    assert mean_score(plant, agent) > 0.8 * mean_score(Tank(0.9, 2), clipped(PI()))
    assert 0.079 < np.abs(np.diff(np.reshape(plant.sent, (-1, 20)))).max() <= 0.08

    again = mftorch.load(tmp_path / "early.pt", task).learn(episodes=2)
    assert np.array_equal(again.target.actions, learner.target.actions)
    assert mean_score(plant, again.agent()) == mean_score(plant, agent)

    learner.save(tmp_path / "late.pt")
    with pytest.raises(mftorch.InputError, match="needs it"):
        mftorch.load(tmp_path / "late.pt")
    with pytest.raises(mftorch.InputError, match="Give safe= again"):
        mftorch.load(tmp_path / "late.pt", task_of(controller=PI, history=3, max_action_change=0.08))
    loaded = mftorch.load(tmp_path / "late.pt", controller=PI())
    assert mean_score(plant, loaded.agent()) == mean_score(plant, agent)
    for refused in (lambda: loaded.predict([3.0]), lambda: mftorch.export_table(loaded, tmp_path / "table.csv")):
        with pytest.raises(mftorch.InputError, match="depends on the past"):
            refused()

    agent.reset()
    pi.reset()
    assert agent([12.0]) == pytest.approx(pi([12.0]))  # no episode has been anywhere near

    pytest.importorskip("onnxruntime")
    assert mftorch.export_onnx(loaded, tmp_path / "a.onnx") == ["observations", "memory", "controller"]
    assert mean_score(plant, through_onnx(tmp_path / "a.onnx", PI())) == pytest.approx(mean_score(plant, agent), 1e-4)


def test_a_simulator_with_the_wrong_sign_does_not_lead_it_away():
    class Reversed(Tank):
        def step(self, action):
            return super().step(2 - action)

    learner = learner_of(task_of(plant := Tank(), Reversed, controller=proportional)).learn(episodes=1)
    assert mean_score(plant, learner.predict) >= mean_score(plant, clipped(proportional)) - 1e-4


def test_on_real_evidence_alone_it_departs_at_most_twice_as_far_as_real_episodes_have(monkeypatch):
    monkeypatch.setattr(effects, "_bears_out_cheap_data", lambda *_: False)
    monkeypatch.setattr(effects, "_foresees_departures", lambda *_: True)
    learner = learner_of(task_of(plant := Tank(), controller=proportional)).learn(episodes=1).learn(episodes=1)
    used, tried = (np.array([row.get(name, 0) for row in learner.history]) for name in (SHARE, TRIED))
    assert used[-2] == 0 < tried[-2] and 0 < used[-1] <= 2 * tried[-2]
    assert mean_score(plant, learner.predict) > mean_score(plant, clipped(proportional))


def test_a_departure_too_bold_to_learn_by_is_tried_in_a_smaller_dose(monkeypatch):
    learner, rng = learner_of(task_of(controller=proportional)).fit(), np.random.default_rng(0)
    worlds, controller = learner.transfer.worlds, learner.values
    trials = Trials(worlds.futures(rng), controller, 20, worlds.margin, rng)
    monkeypatch.setattr(trials, "tolerable", lambda outcome, loss=0.0: loss > 0.1 or trials.lead(outcome).estimate < 1)
    more = Mock(Actor, best=lambda views: np.full((len(views), 1), 0.5))  # the controller pumps too little
    bold = LoopPolicy(controller.loop, np.array([0.3]), more)
    policy, lead, collecting = trials.departed(bold, None, Shares(at_all=0.5, in_use=0.0), crossing=False)
    assert policy.share == lead.estimate == 0 and 0 < collecting.share < 0.25
    assert trials.departed(bold, None, Shares(0.5, 1.0), False).policy.share == 0.5


def test_the_shield_gives_way_to_the_controller_before_a_delayed_overflow():
    task = task_of(Tank(1, 2), lambda: Tank(1, 2), controller=proportional, safe=lambda level: level[0] < 7, history=2)
    learner = learner_of(task).fit()
    learner.experience.extend(task.high.episodes(Operating(learner.values, 1.0), 3, np.random.default_rng(0)))
    model, counted = learner.transfer.cheap.model(learner.target).fitted(learner.target), []

    class Reckless(LoopPolicy):
        def act(self, views, legal=None):
            return np.full((len(views), 1), 1.4)

    policy, rng = Reckless(task.loop, np.ones(1)), np.random.default_rng(1)
    shielded = Operating(
        policy,
        0,
        lambda rng: Shield(policy, ReplayedWorld(model, 20, 8, rng), model.margin, lambda: counted.append(1), rng),
    )
    assert task.high.episodes(Operating(policy), 1, rng).next_states.max() > 8
    assert task.high.episodes(shielded, 1, rng).next_states.max() < 7 and counted


def test_without_a_controller_the_policy_is_trained_to_stay_within_the_limits():
    learner = learner_of(task_of(plant := Tank(), safe=lambda observation: observation[0] < 5.5)).learn(episodes=1)
    mean_score(plant, learner.predict)
    assert max(plant.levels) < 5.5 and np.median(plant.levels) > 4


def test_listed_actions_for_a_plant_outside_python(tmp_path):
    pytest.importorskip("onnxruntime")
    rig, spaces_ = Tank(0.9, 1), {"observation_space": Tank.observation_space, "action_space": Tank().action_space}
    options = {"controller": proportional, "history": 2, "action_levels": 9, "max_action_change": 0.5}
    learner = learner_of(mftorch.Task(low=lambda: Tank(1, 1), horizon=20, **spaces_, **options)).fit()
    mftorch.export_onnx(learner, tmp_path / "a.onnx", explore=True)
    calm, _ = (episode(rig, through_onnx(tmp_path / "a.onnx", proportional, noise), 0) for noise in (0.0, 9.0))
    assert set(rig.sent[:20]) == {0.75} and set(rig.sent[20:]) == {1.0}

    levels, rig.sent, rig.levels = [], [], []
    for seed in range(8):
        levels.append(rig.reset(seed=seed)[0][0])
        episode(rig, learner.agent(explore=True, seed=seed), seed)
    after = np.reshape(rig.levels, (8, 20))
    before = np.c_[levels, after[:, :-1]].ravel()
    learner.observe(mftorch.Transitions(before, rig.sent, -abs(after.ravel() - 6), after.ravel(), np.zeros(160))).fit()
    mftorch.export_onnx(learner, tmp_path / "b.onnx")
    score = mean_score(rig, through_onnx(tmp_path / "b.onnx", proportional))
    assert score == mean_score(rig, learner.agent()) and score > 0.85 * calm
    assert np.abs(np.diff(np.reshape(rig.sent, (-1, 20)))).max() <= 0.5


def test_on_discrete_states_it_finds_the_one_route_within_the_limits():
    def lake():
        return gym.make("FrozenLake-v1", desc=["SFF", "FFF", "FFG"], is_slippery=False)

    task = mftorch.Task(
        lake, lake, controller=lambda cell: 0, safe=lambda cell: cell not in (3, 4), horizon=6, gamma=0.8
    )
    learner = mftorch.MFMC(task, low_steps=25_000).learn(steps=6)
    assert [learner.predict(cell) for cell in (0, 1, 2, 5)] == [2, 2, 1, 1]


def test_a_time_limit_that_is_reported_as_an_ending_is_none():
    cheap = learner_of(task_of(controller=PI)).transfer.cheap
    states, last = np.zeros((40, 1)), np.arange(40) % 20 == 19
    steps = Samples(states, states, np.zeros(40), states, last.astype(float), last)
    assert not cheap.in_episodes(steps).terminated.any()
    assert cheap.in_episodes(steps[5:]).terminated.tolist() == [0] * 14 + [1] + [0] * 20


def test_an_agent_of_a_plain_task_is_its_policy():
    with warnings.catch_warnings(action="ignore"):
        learner = mftorch.FQI(task_of(low=None, action_levels=3), q=mftorch.Network(steps=5, width=8), fill=0)
        agent = learner.learn(episodes=1).agent()
    agent.reset()
    assert [agent([level]) for level in range(9)] == list(learner.predict(np.arange(9.0)))


def test_a_forbidden_band_narrower_than_the_margin_is_not_stepped_over():
    loop = task_of(safe=lambda level: not 4.9 < level[0] < 5.1).loop
    assert loop.near(np.array([[5.0], [4.0], [4.5], [6.0]]), np.ones(1)).tolist() == [True, True, False, True]


def test_replayed_jumps_keep_a_set_point_among_the_levels_that_are_asked_for():
    class Tracking(Tank):
        observation_space = spaces.Box(-20, 30, (2,), np.float64)

        def reset(self, **options):
            level, self.wanted = super().reset(**options)[0], self.np_random.uniform(5, 7)
            return np.r_[level, self.wanted], {}

        def step(self, action):
            self.wanted = self.np_random.uniform(5, 7) if self.np_random.random() < 0.1 else self.wanted
            return np.r_[super().step(action)[0], self.wanted], -abs(self.level - self.wanted), False, False, {}

    learner, rng = learner_of(task_of(Tracking(), Tracking, controller=proportional)).fit(), np.random.default_rng(0)
    world, lanes = learner.transfer.worlds.futures(rng), np.arange(64)
    states, wanted = world.reset_to(lanes, np.tile([6.0, 5.0], (64, 1)), rng), []
    for _ in range(20):
        wanted.append((states := world.step(lanes, states, np.ones((64, 1)), rng).next_states)[:, 1])
    assert np.min(wanted) >= 5 and 6 < np.max(wanted) <= 7


def test_cheap_episodes_are_measured_by_how_much_more_they_lose_than_the_real_ones():
    def steps(rewards):
        none = np.zeros((len(rewards), 1))
        return Samples.independent(none, none, np.array(rewards, float), none, none[:, 0])

    real = steps([5, 5, 3, 3])  # a good reward is 5, and they lose 1 a step
    assert loss_ratio(steps([2] * 10), real) == pytest.approx(3)
    assert loss_ratio(steps([-95] * 10), real) == pytest.approx(100)
    assert loss_ratio(steps([-95] * 8 + [4] * 2), real) == pytest.approx(1)  # one source that works is enough
