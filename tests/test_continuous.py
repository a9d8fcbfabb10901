"""Continuous actions, against the solution of the Riccati equation."""

import csv

import numpy as np
import pytest
from gymnasium import spaces
from torch.utils.flop_counter import FlopCounterMode
from worlds import Counted, Slider, quick, score

import mftorch
from mftorch import InputError
from mftorch.solvers.td3 import TD3

POINTS, GAMMA = np.linspace(-0.8, 0.8, 5)[:, None], 0.8
VALUE, GAIN = Slider().riccati(GAMMA)


def slider(**changes):
    return mftorch.Task(**{"high": Slider(), "low": Slider, "gamma": GAMMA} | changes)


def learner(kind, task, **settings):
    return kind(task, mftorch.Network(width=24), **settings)


def random_steps(env, count):
    rng, rows = np.random.default_rng(0), []
    for seed in range(count):
        state, action = env.reset(seed=seed)[0], np.float32(rng.uniform(-2, 2, 1))
        following, reward, *_ = env.step(action)
        rows.append((state, action, reward, following, False))
    return mftorch.Transitions(*map(list, zip(*rows, strict=True)))


@pytest.fixture(scope="module")
def solved():
    return learner(mftorch.MFMC, slider(), solver="ppo", low_steps=100_000).fit()


def test_ppo_finds_the_linear_quadratic_regulator_and_its_values(solved):
    np.testing.assert_allclose(solved.predict(POINTS), -GAIN * POINTS, atol=0.15)
    values = solved.q_values([0.8], np.float32([[-0.8 * GAIN], [1.0]]))
    assert values[0] - values[1] == pytest.approx((1 + GAMMA * VALUE) * 1.3**2 + 0.1 - VALUE * 0.8**2, rel=0.3)
    assert Slider.action_space.contains(solved.predict([50.0]))
    with pytest.raises(InputError, match="name those to be valued"):
        solved.q_values([0.0])


def test_the_exports_hold_the_actor(solved, tmp_path):
    mftorch.export_table(solved, tmp_path / "table.csv", {solved.task.layout.names[0]: POINTS})
    cells = np.array(list(csv.reader((tmp_path / "table.csv").read_text().splitlines()))[1:], float)
    np.testing.assert_allclose(cells[:, 1:], solved.predict(POINTS), atol=1e-6)
    onnxruntime = pytest.importorskip("onnxruntime")
    mftorch.export_onnx(solved, tmp_path / "policy.onnx")
    actions = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"observations": POINTS})[0]
    np.testing.assert_allclose(actions, solved.predict(POINTS), atol=1e-4)


@pytest.mark.parametrize("kind", [mftorch.MFMC, mftorch.IWFQI])
def test_real_steps_correct_a_simulator_that_lacks_a_drift(kind):
    high = Slider(drift=0.4)
    trained = learner(kind, slider(high=high), low_steps=1500, round_episodes=12).learn(12)
    assert trained.chosen()["solver"] == "td3"
    blind, knowing = (score(high, lambda x, d=d: np.float32(-GAIN * (x + d)).clip(-2, 2)) for d in (0, 0.45))
    assert score(high, trained.predict) > blind + 0.5 * (knowing - blind)


def test_logs_of_continuous_actions_are_learned_from(monkeypatch):
    steps = random_steps(Slider(), 300)
    task = mftorch.Task(target=steps, action_space=Slider.action_space, gamma=GAMMA)
    monkeypatch.setattr(TD3, "later_steps", 2500)
    trained = learner(mftorch.FQI, task).fit()
    np.testing.assert_allclose(trained.predict(POINTS), -GAIN * POINTS, atol=0.4)
    assert len(trained.observe(steps).target) == 600


def test_a_resumed_run_equals_a_whole_one_and_its_journal_holds_the_actions_sent(tmp_path):
    sent = []

    class Recording(Slider):
        def move(self, state, action):
            sent.append(action.copy())
            return super().move(state, action)

    for name, high, episodes in (("whole", Recording(), 2), ("halves", Slider(), 1)):
        started = learner(mftorch.MFMC, slider(high=high), low_steps=300, round_episodes=1)
        mftorch.run(started, tmp_path / name, episodes, progress=False)
    mftorch.resume(tmp_path / "halves", slider(), episodes=2, progress=False)
    whole, halves = (mftorch.load(tmp_path / name) for name in ("whole", "halves"))
    np.testing.assert_array_equal(whole.predict(POINTS), halves.predict(POINTS))
    np.testing.assert_array_equal(mftorch.read_transitions(tmp_path / "halves").actions, sent)
    assert mftorch.report(tmp_path / "whole").exists()


def test_a_pilot_and_an_evaluation_take_continuous_actions(solved):
    found = mftorch.pilot(learner(mftorch.MFMC, slider(high=Slider(drift=0.4)), low_steps=300), episodes=4).findings[0]
    assert {difference.outcome for difference in found.differences} == {"reward", "next obs"}
    assert solved.evaluate(200).mean() == pytest.approx(score(Slider(), solved.predict, 200), abs=0.04)


class Mixer(Counted):
    """Each of 20 valves has its own range, and is best a quarter of the way up or down, by the sign of the state."""

    limit, observation_space = 2, spaces.Box(-1, 1, (1,), float)
    action_space = spaces.Box(np.zeros(20), np.arange(1.0, 21), dtype=float)

    def start(self):
        return self.np_random.choice([-1.0, 1.0], 1)

    def move(self, state, action):
        return self.start(), -np.square(action / self.action_space.high - 0.5 - state / 4).sum(), False


def test_twenty_dimensions_with_ranges_of_their_own():
    trained = learner(mftorch.MFMC, mftorch.Task(Mixer, Mixer, gamma=0.0), solver="ppo", low_steps=130_000).fit()
    shares = trained.predict([[-1.0], [1.0]]) / Mixer.action_space.high
    np.testing.assert_allclose(shares, [[0.25] * 20, [0.75] * 20], atol=0.12)


def test_action_levels_still_give_a_grid():
    trained = quick(mftorch.MFMC, slider(action_levels=5)).fit()
    assert trained.predict([[-0.8], [0.0], [0.8]]).tolist() == [[1], [0], [-1]]


def test_the_arithmetic_of_a_fit_grows_no_faster_than_the_listed_actions():
    def operations(levels):
        with FlopCounterMode(display=False) as counter:
            trained = quick(mftorch.MFMC, slider(action_levels=levels), iterations=4).fit()
        assert np.sign(trained.predict([[-0.8], [0.8]])).tolist() == [[1], [-1]]
        return counter.get_total_flops()

    assert operations(256) < 8 * operations(32)
