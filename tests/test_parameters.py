"""Calibrating a simulator's own parameters, and a reward that is known."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats
from worlds import Counted, Line, quick

import mftorch
from mftorch import InputError
from mftorch.estimators.least_squares import robust_fit


class Cart(Counted):
    """The speed follows `force / mass` and loses `drag`. `colour` does nothing. It pays for a speed of 0.5."""

    observation_space, action_space, limit = spaces.Box(-5, 5, (1,), np.float64), spaces.Discrete(3), 30

    def __init__(self, force=0.1, mass=1.0, drag=0.1, colour=0.5, gusts=0.0, sensor=0.0):
        self.push, self.drag, self.gusts, self.sensor = force / mass, drag, gusts, sensor

    def start(self):
        return self.np_random.uniform(-1, 1, 1)

    def move(self, state, action):
        speed = (1 - self.drag) * state + self.push * (action - 1) + self.gusts * self.np_random.normal()
        return speed, -abs(float(speed[0]) - 0.5), False

    def step(self, action):
        speed, *rest = super().step(action)
        return speed + self.sensor * self.np_random.normal(), *rest


class Unsettable(Cart):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)


RANGES = {"force": (0.02, 0.5), "drag": (0.0, 0.4)}


def calibrated(real, low=Cart, ranges=RANGES, kind=mftorch.MFMC, episodes=2, **options):
    learner = quick(kind, mftorch.Task(real, low, parameters=ranges, gamma=0.9, **options), epsilon=0.5, low_steps=2000)
    learner.fit().settings.round_episodes = episodes
    return learner.learn(episodes=episodes)


@pytest.mark.parametrize(("kind", "low"), [(mftorch.MFMC, Cart), (mftorch.IWFQI, Cart), (mftorch.MFMC, Unsettable)])
def test_exact_parameters_are_found_with_or_without_setting_the_state(kind, low):
    found = calibrated(Cart(force=0.3, drag=0.25), low, kind=kind).parameters
    assert found == pytest.approx({"force": 0.3, "drag": 0.25}, rel=1e-3)
    assert all(one.identified and one.interval[0] <= one <= one.interval[1] for one in found.values())


def test_what_the_steps_cannot_tell_is_named_and_trained_across(tmp_path):
    ranges = RANGES | {"mass": (0.2, 5.0), "colour": (0.0, 1.0)}
    learner = calibrated(Cart(force=0.3, drag=0.25), ranges=ranges)
    found = learner.parameters
    assert [name for name in ranges if found[name].identified] == ["drag"]
    force, drag, mass, _ = learner.lows[0]._variant.draws.T
    assert np.ptp(np.log(mass)) > 0.5 and force / mass == pytest.approx(0.3, rel=0.01)
    assert drag == pytest.approx(0.25, rel=0.01)
    learner.save(tmp_path / "saved.pt")
    assert repr(mftorch.load(tmp_path / "saved.pt").parameters) == repr(found)


def test_noise_that_ignores_the_seed_is_no_evidence():
    def unseeded(force=0.1, colour=0.5):
        cart = Cart(force)
        cart.move = lambda state, action: (Cart.move(cart, state, action)[0] + 0.02 * luck.normal(), 0.0, False)
        return cart

    luck = np.random.default_rng(0)
    found = calibrated(unseeded(0.3), unseeded, {"force": (0.02, 0.5), "colour": (0, 1)}).parameters
    assert found["force"] == pytest.approx(0.3, rel=0.05) and not found["colour"].identified


def test_the_policy_is_that_of_the_calibrated_simulator_and_the_task_keeps_its_own():
    learner = calibrated(Cart(force=-0.2), ranges={"force": (-0.5, 0.5)})
    assert learner.predict([[-0.5], [1.0]]).tolist() == [0, 2] and not learner.set_aside
    assert learner.task.simulators[0].env.push == 0.1


def test_a_noisy_sensor_does_not_pass_for_drag():
    """Regression on single steps would give a drag near 0.2, since the sensor's error is a tenth of the variance."""
    real = Cart(force=0.1, drag=0.05, sensor=0.1)
    learner = quick(mftorch.MFMC, mftorch.Task(low=Cart, high=real, parameters=RANGES), low_steps=30_000)
    learner.prepare()
    learner.experience.extend(learner.task.high.episodes(learner.domain.uniform, 10, np.random.default_rng(0)))
    learner.transfer.identified(learner.target, np.random.default_rng(0))
    assert learner.metrics["parameters/drag/estimate"] == pytest.approx(0.05, abs=0.012)


def test_the_fit_and_its_covariance_are_those_of_ordinary_least_squares():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 1, 1))
    y = 0.3 + 0.6 * x + 0.1 * rng.normal(size=x.shape)
    fit = robust_fit(lambda point, _: y - point[0] - point[1] * x, np.full(2, 0.5), np.full(2, 0.5), np.zeros(1), True)
    line = stats.linregress(x.ravel(), y.ravel())
    assert fit.point == pytest.approx([line.intercept, line.slope], abs=0.002)
    assert np.diag(fit.covariance) ** 0.5 == pytest.approx([line.intercept_stderr, line.stderr], rel=0.2)
    y[:20] += 50
    assert robust_fit(lambda point, _: y - point[0] - point[1] * x, fit.point, fit.point, np.zeros(1), True).point == (
        pytest.approx(fit.point, abs=0.03)
    )


def test_each_cheap_environment_gets_the_parameters_that_it_takes():
    sources = {"near": Cart, "far": lambda drag: Cart(force=0.3, drag=drag)}
    ranges = {"drag": (0.0, 0.4), "near": {"force": (0.02, 0.5)}}
    task = mftorch.Task(Cart(force=0.3, drag=0.25), sources=sources, parameters=ranges, gamma=0.9)
    found = quick(mftorch.IWFQI, task).learn(episodes=2).parameters
    assert found == pytest.approx({"near.drag": 0.25, "near.force": 0.3, "far.drag": 0.25}, rel=1e-3)


@pytest.mark.parametrize("low", ["Pendulum-v1", partial(gym.make, "Pendulum-v1", g=4.0)])
def test_a_gymnasium_id_takes_its_constructors_arguments(low):
    found = calibrated(gym.make("Pendulum-v1", g=7.0), low, {"g": (1, 20)}, episodes=1, action_levels=3, horizon=20)
    assert found.parameters["g"] == pytest.approx(7, rel=1e-3)


def fragile(drag=0.1):
    assert drag > 0, "the drag must be positive"
    return Cart(drag=drag)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parameters": {"frce": (0, 1)}}, "names 'frce'.*force"),
        ({"parameters": {"force": (1, 0)}}, "'force' needs a range"),
        ({"parameters": {"force": 0.3}}, "'force' needs a range"),
        ({"parameters": ["force"]}, "must be a dict"),
        ({"parameters": RANGES, "low": Cart()}, "finished environment"),
        ({"parameters": {"drag": (0, 1)}, "low": fragile}, "fails with drag=0.*must be positive"),
        ({"reward": lambda observation, action: 0}, "must return one number"),
        ({"reward": lambda *_: [1, 2]}, "must return one number"),
        ({"reward": lambda *_: np.nan}, "reward returned nan"),
        ({"reward": "costs.reward"}, "module:function"),
    ],
)
def test_bad_input_is_named_before_a_real_step(options, message):
    real = Cart()
    with pytest.raises(InputError, match=message):
        quick(mftorch.MFMC, mftorch.Task(real, **{"low": Cart} | options)).learn(episodes=1)
    assert real.steps == 0


@pytest.mark.parametrize("kind", [mftorch.MFMC, mftorch.IWFQI])
def test_a_known_reward_pays_the_cheap_steps(kind):
    real, low = Line(), Line(goal=-0.5, push=0.1)
    task = mftorch.Task(real, low, reward=lambda _, __, following: -abs(following[0] - 0.5), gamma=0.8)
    assert real.solved_by(learner := quick(kind, task).fit())
    assert real.solved_by(learner.learn(episodes=4)) and not learner.set_aside


def test_a_reward_that_the_real_system_contradicts_is_refused_and_the_steps_are_kept():
    learner = quick(mftorch.MFMC, mftorch.Task(Line(), Line, reward=lambda _, __, following: abs(following[0] - 0.5)))
    with pytest.raises(InputError, match="does not give what the real system pays"):
        learner.learn(episodes=2)
    assert len(learner.target) == 20
