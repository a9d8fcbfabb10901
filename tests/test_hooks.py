"""An override does what it says, or is refused. The contract test covers those that only call their parents."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from worlds import Chain, Line, Slider, line_task, logs, quick, slippery

import mftorch
from mftorch import FQI, IWFQI, MC, MFMC, InputError, Task
from mftorch.models.q.losses import best_constant, is_squared_error


def with_loss(loss, kind=mftorch.Auto, **settings):
    small = {"steps": 10, "width": 16, "centres": 8}
    return type("Own", (kind,), {"loss": lambda self, *both: loss(*both)})(**small | settings)


def absolute(predictions, targets):
    return (predictions - targets).abs()


def upper_quartile(predictions, targets):
    return torch.maximum(0.75 * (targets - predictions), 0.25 * (predictions - targets))


def passing(kind, *hooks):
    def method(name):
        return lambda self, *arguments: getattr(kind, name)(self, *arguments)

    return type("Passing", (kind,), {name: method(name) for name in hooks})


class Double(FQI):
    def bootstrap(self, values, previous):
        return values.gather(1, previous.argmax(1, keepdim=True))


class Skewed(Line):
    """Rewards are exponential, with the mean 1 and the median 0.69."""

    def move(self, state, action):
        return super().move(state, action)[0], self.np_random.exponential(), False


class Lottery(mftorch.BatchEnv):
    """One step, which pays 10 with the chance 0.2."""

    observation_space, action_space, horizon = Slider.observation_space, Slider.action_space, 1

    def starts(self, count, rng):
        return rng.uniform(-1, 1, (count, 1))

    def transition(self, states, actions, rng):
        return states, 10.0 * (rng.random(len(states)) < 0.2), np.ones(len(states), bool)


@pytest.mark.parametrize(("loss", "share"), [(absolute, 0.5), (upper_quartile, 0.75)])
def test_each_pair_gets_the_quantile_of_its_rewards(loss, share):
    rng = np.random.default_rng(0)
    states, actions = rng.integers(2, size=(2, 2000))
    rewards = rng.lognormal(states + actions)
    given = mftorch.Transitions(states, actions, rewards, states, np.ones(2000, bool))
    learner = FQI(Task(target=given, observation_space=gym.spaces.Discrete(2)), with_loss(loss)).fit()
    expected = [[np.quantile(rewards[(states == s) & (actions == a)], share) for a in (0, 1)] for s in (0, 1)]
    np.testing.assert_allclose(learner.q_values([0, 1]), expected, rtol=0.03)


def test_medians_are_backed_up_through_the_bellman_iterations():
    rewards, zeros = np.random.default_rng(0).exponential(size=501), np.zeros(501, int)
    given = mftorch.Transitions(zeros, zeros, rewards, zeros, zeros > 0)
    task = Task(target=given, gamma=0.8, observation_space=gym.spaces.Discrete(1))
    assert FQI(task, with_loss(absolute)).fit().q_values(0) == pytest.approx([np.median(rewards) / 0.2], rel=0.02)


@pytest.mark.filterwarnings("ignore:The .* do not match")
def test_real_returns_that_correct_a_simulator_keep_to_the_loss():
    task = Task(target=logs(Skewed(), 500), low=Line(), gamma=0.0)
    learner = quick(MFMC, task, q=with_loss(absolute), calibrate=False, low_steps=500).fit()
    assert learner.q_values(np.linspace(-0.8, 0.8, 9)[:, None]).mean() == pytest.approx(np.log(2), abs=0.1)


@pytest.mark.parametrize("solver", ["q_lambda", "ppo"])
def test_a_solver_that_plays_keeps_to_the_loss(solver):
    grid = {"action_levels": [-1, 1]} if solver == "q_lambda" else {}
    task = Task(Lottery(), Lottery(), **grid)
    learner = MFMC(task, with_loss(absolute), solver=solver, low_steps=20_000).fit()
    assert learner.q_values([0.0], [1.0]) == pytest.approx(0, abs=0.4)  # the mean is 2


def test_losses_are_told_apart_by_what_they_return():
    assert is_squared_error(lambda *both: torch.nn.functional.mse_loss(*both, reduction="none"))
    assert not is_squared_error(lambda one, other: (one - other).square().clamp(max=100))
    assert best_constant(absolute, torch.tensor([1.0, 2.0, 100.0])) == pytest.approx(2, abs=0.01)


def test_on_the_lake_overrides_that_call_their_parents_keep_the_table():
    def learned(kind, q):
        task = Task("FrozenLake-v1", gym.make("FrozenLake-v1", success_rate=0.6))
        return kind(task, q, low_steps=1000).learn(steps=60)

    own = learned(passing(MFMC, "targets", "alpha", "controls"), passing(mftorch.Auto, "loss")())
    assert own.chosen()["solver"] == "table"
    np.testing.assert_array_equal(own.q_values(np.arange(16)), learned(MFMC, None).q_values(np.arange(16)))


def test_bootstrap_is_given_the_iteration_before():
    """With one state that pays 1 and ends half the time, iteration k adds the value of iteration k - 2."""

    class Lagging(FQI):
        def bootstrap(self, values, previous):
            return previous

    given = mftorch.Transitions([0, 0], [0, 0], [1, 1], [0, 0], [True, False])
    task = Task(target=given, gamma=1.0, observation_space=gym.spaces.Discrete(1))
    found = [Lagging(task, mftorch.Table(), iterations=count).fit().q_values(0)[0] for count in (1, 2, 3, 4, 5)]
    assert found == pytest.approx([1, 1, 1.5, 1.5, 1.75])


def test_double_fqi_is_the_one_that_keeps_its_own_state():
    class Stateful(FQI):
        rewards = previous = None

        def targets(self, rewards, discounts, next_values):
            chooser = self.previous if rewards is self.rewards else next_values
            self.rewards, self.previous = rewards, next_values.clone()
            return rewards + discounts * next_values.gather(1, chooser.argmax(1, keepdim=True))[:, 0]

    task = Task(target=logs(slippery(0.6), 60), low=slippery(0.6), gamma=0.8)
    stateless, stateful, single = (
        kind(task, mftorch.Table(), iterations=3, **options).fit().q_values([0, 1, 2])
        for kind, options in ((Double, {}), (Stateful, {}), (FQI, {"solver": "fitted"}))
    )
    np.testing.assert_array_equal(stateless, stateful)
    assert not np.allclose(stateless, single)


def test_q_lambda_bootstraps_as_it_is_told():
    class Myopic(MFMC):
        def bootstrap(self, values, previous):
            return 0 * previous

    def chain():
        return Chain([[[1]]], [[1]], limit=1)

    learner = Myopic(Task(chain, chain, gamma=0.9), solver="q_lambda", low_steps=2000).fit()
    assert learner.q_values(0) == pytest.approx([1], abs=0.05)


class Costly(MFMC):
    """Singles out an ending that pays nothing, such as a hole in the lake."""

    def targets(self, rewards, discounts, next_values):
        return super().targets(rewards - 1.0 * ((rewards == 0) & (discounts == 0)), discounts, next_values)


class Soft(MFMC):
    def explore(self, values):
        return values.softmax(1)


class Halved(MFMC):
    def controls(self, *arguments):
        return super().controls(*arguments) / 2


class Trusting(MFMC):
    def alpha(self, returns, controls, episode, trust):
        return trust


class Clipped(IWFQI):
    def weights(self, *arguments):
        return [weights.clip(max=2) for weights in super().weights(*arguments)]


class Averaged(MFMC):
    def bootstrap(self, values, previous):
        return (values + previous) / 2


class CostlyMC(MC):
    def targets(self, rewards, discounts, next_values):
        return rewards - 1


@pytest.mark.parametrize(
    ("hook", "make"),
    [
        ("targets", lambda: Costly(Task(slippery(0.7), slippery(0.7)), solver="table")),
        ("controls", lambda: Halved(Task(slippery(0.7), slippery(0.7)), solver="table")),
        ("loss", lambda: FQI(Task(slippery(0.7)), with_loss(absolute), solver="table")),
        ("targets", lambda: CostlyMC(line_task())),
        ("bootstrap", lambda: Averaged(Task(Slider(), Slider()))),
        ("explore", lambda: Soft(line_task(history=2))),
        ("alpha", lambda: Trusting(line_task(controller=lambda x: 0))),
        ("weights", lambda: Clipped(line_task(safe=lambda x: True))),
    ],
)
def test_an_override_that_cannot_be_honoured_is_refused_before_any_real_step(hook, make):
    learner = make()
    with pytest.raises(InputError, match=f"your own {hook}"):
        learner.learn(episodes=1)
    assert learner.ledger.high_steps == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env", [Line, Slider])
@pytest.mark.parametrize(("kind", "hooks"), [(IWFQI, ["explore", "weights"]), (MFMC, ["controls", "alpha"])])
def test_a_loop_accepts_overrides_that_call_their_parents(env, kind, hooks):
    learner = passing(kind, *hooks)(Task(env(), env(), history=2), low_steps=200)
    learner.prepare()
    assert learner.own_hooks(*hooks) == []


def test_an_override_that_departs_later_is_refused_then():
    class Late(FQI):
        calls = 0

        def targets(self, rewards, discounts, next_values):
            self.calls += 1
            return super().targets(rewards + bool(self.history), discounts, next_values)

    learner = Late(Task(slippery(0.7)), round_episodes=1)
    with pytest.raises(InputError, match="your own targets"):
        learner.learn(episodes=2)
    assert (len(learner.history), learner.calls) == (1, 0)
