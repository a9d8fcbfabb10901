"""What a simulator needs to offer, and what is made of the states that it can be set to."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv, MountainCarEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from worlds import Counted, Line, quick, score, unsettable

import mftorch
from mftorch.tasks.domain import Domain
from mftorch.tasks.probe import probe

BOTH = [mftorch.MFMC, mftorch.IWFQI]


def probed(make):
    task = mftorch.Task(make, make)
    return task.simulators[0], probe(task.simulators[0], Domain(task).uniform)


class Motor(Counted):
    """Running hard pays 1 instead of 0.6, and builds up a heat that no observation shows. Above 2.5 it costs 3."""

    limit, action_space, observation_space = 30, spaces.Discrete(2), spaces.Box(-1, 1, (1,), float)

    def reset(self, **arguments):
        self.heat = 0.0
        return super().reset(**arguments)

    def start(self):
        return self.np_random.uniform(-1, 1, 1)

    def move(self, state, action):
        reward, self.heat = 0.6 + 0.4 * action + state[0] - 3 * (self.heat > 2.5), 0.95 * self.heat + action
        return self.start(), reward, False


class LooseMotor(Motor):
    """Its noise comes from a generator that a seed does not reach."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def start(self):
        return self.generator.uniform(-1, 1, 1)


@pytest.mark.parametrize("make", [Motor, LooseMotor, lambda: gym.make("Taxi-v4", fickle_passenger=True)])
def test_hidden_state_is_found_by_replaying_the_simulators_own_steps(make):
    assert not probed(make)[1].settable


@pytest.mark.parametrize("make", [Line, "Taxi-v4", "CartPole-v1"])
def test_a_state_that_is_all_there_is_can_be_set(make):
    assert probed(make)[1].settable


class Motors(Motor):
    observation_space = spaces.Discrete(3)

    def start(self):
        return self.np_random.integers(3)

    def move(self, state, action):
        return super().move([state], action)


@pytest.mark.filterwarnings("ignore::mftorch.MftorchWarning")
@pytest.mark.parametrize("make", [Motor, unsettable(Motor), Motors])
@pytest.mark.parametrize("kind", BOTH)
def test_with_hidden_state_the_policy_is_as_good_as_the_best_constant(kind, make, tmp_path):
    quick(kind, mftorch.Task(make(), make, gamma=0.95)).learn(2).save(tmp_path / "policy.pt")
    assert score(make(), mftorch.load(tmp_path / "policy.pt").predict) > score(make(), lambda _: 0) - 1.5


def test_the_pilot_does_not_claim_that_a_state_is_set_or_blame_the_units():
    with pytest.warns(mftorch.MftorchWarning, match="has state that its reset does not set"):
        text = str(mftorch.pilot(quick(mftorch.MFMC, mftorch.Task(Motor(), Motor, gamma=0.9)), episodes=3))
    assert "only partly set" in text
    assert "really set" not in text and "units" not in text


class Degrees(CartPoleEnv):
    UNITS = np.array([1, 1, 57.3, 57.3])

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,), float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = options["state"] / self.UNITS if options else self.state
        return self.state * self.UNITS, {}

    def step(self, action):
        observation, *rest = super().step(action)
        return observation * self.UNITS, *rest


class Mirrored(gym.Wrapper):
    def __init__(self):
        super().__init__(MountainCarEnv())

    def mirror(self, observation):
        return np.float32([-0.6, 0] - observation)

    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=seed)
        if options:
            self.unwrapped.state = observation = self.mirror(options["state"])
        return self.mirror(observation), info

    def step(self, action):
        observation, *rest = self.env.step(action)
        return self.mirror(observation), *rest


class DeafMirrored(Mirrored):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)


@pytest.mark.parametrize(("make", "state"), [(Degrees, [0.1, 0.2, 3.0, -4.0]), (Mirrored, [-0.9, 0.01])])
def test_the_users_own_reset_prevails_over_an_adapter(make, state):
    (simulator, found), env, states = probed(make), make(), np.array([state, state])
    env.reset(options={"state": states[0]})
    assert found.settable
    stepped = simulator.sample(states, np.ones(2, int), np.random.default_rng(0)).next_states
    np.testing.assert_allclose(stepped, [env.step(1)[0]] * 2, rtol=1e-5)


def test_an_adapter_that_sets_another_state_is_not_used():
    assert not probed(DeafMirrored)[1].settable


@pytest.mark.parametrize("name", ["InvertedPendulum-v5", "Hopper-v5", "Walker2d-v5", "Swimmer-v5"])
def test_a_mujoco_task_goes_on_from_an_observation_as_it_did(name):
    pytest.importorskip("mujoco")
    (simulator, found), env, rng = probed(name), gym.make(name), np.random.default_rng(0)
    actions = rng.uniform(-0.1, 0.1, (4, *env.action_space.shape)).astype(np.float32)
    states = np.array([env.reset(seed=1)[0], *(env.step(action)[0] for action in actions)])
    assert found.settable
    stepped = simulator.sample(states[3::-1], simulator.actions.encode(actions[::-1]), rng).next_states
    np.testing.assert_allclose(stepped, states[:0:-1], atol=1e-3)


class Plain(unsettable(Line)):
    def reset(self, seed=None):
        return super().reset(seed=seed)


@pytest.mark.parametrize("low", [Plain, Plain()], ids=["factory", "instance"])
@pytest.mark.parametrize("kind", BOTH)
def test_reset_and_step_are_enough(kind, low):
    assert Line().solved_by(quick(kind, mftorch.Task(Line(), low, gamma=0.8), low_steps=3000).fit())


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_vector_environment_is_a_simulator(mode):
    low = SyncVectorEnv([unsettable(Line)] * 16, autoreset_mode=mode)
    learner = mftorch.MFMC(mftorch.Task(Line(), low, gamma=0.8), solver="q_lambda", low_steps=30_000).fit()
    assert Line().solved_by(learner)
    # Staying at the goal costs about 0.12 a step, and a step into a new episode must not count.
    assert learner.q_values([0.5]).max() == pytest.approx(-0.6, abs=0.35)


class Millimetres(Line):
    def __init__(self):
        super().__init__(scale=1000.0)


@pytest.mark.parametrize("kind", BOTH)
def test_both_learners_start_from_the_policy_of_a_mapped_simulator(kind):
    task = mftorch.Task(Line(), Millimetres, state_map=lambda x: 1000 * x, gamma=0.8)
    learner = quick(kind, task, low_steps=3000).fit()
    assert Line().solved_by(learner) and task.high.env.steps == 0


def test_cheap_data_that_a_learner_cannot_use_costs_no_real_step():
    task = mftorch.Task(Line(), sources=[mftorch.Rollout(Line, steps=50)])
    with pytest.raises(mftorch.InputError, match="only sources"):
        mftorch.MFMC(task).learn(1)
    assert task.high.env.steps == 0


class Gates(Counted):
    """Action 2 pays most, but `info` allows it in state 0 alone, and taking it elsewhere breaks the plant."""

    action_space = spaces.Discrete(3)

    def __init__(self, discrete=True):
        self.observation_space = spaces.Discrete(3) if discrete else spaces.Box(0, 2, (1,), float)
        self.shown = int if discrete else lambda place: np.array([place], float)

    def start(self):
        return self.shown(self.np_random.integers(3))

    def move(self, state, action):
        assert action < 2 or not np.any(state)
        return self.start(), float(action), False

    def info(self):
        return {"action_mask": np.array([1, 1, not np.any(self.state)], np.int8)}

    def reset(self, **arguments):
        return super().reset(**arguments)[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()


@pytest.mark.parametrize("discrete", [True, False])
@pytest.mark.parametrize("kind", [*BOTH, mftorch.FQI])
def test_an_action_mask_in_info_is_obeyed(kind, discrete, tmp_path):
    env = Gates(discrete)
    learner = quick(kind, mftorch.Task(env, Gates(discrete), gamma=0.5)).learn(6)
    learner.evaluate(2)
    learner.save(tmp_path / "policy.pt")
    for policy in (learner, mftorch.load(tmp_path / "policy.pt")):
        assert [policy.predict(env.shown(place)) for place in range(3)] == [2, 1, 1]
    assert learner.predict(env.shown(0), action_mask=[1, 1, 0]) == 1
