import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import mftorch
from mftorch import FQI, Network, envs
from mftorch.envs import acrobot, dam, puddle
from mftorch.tasks.device_rollouts import scoring_episodes

BUILT_IN = [envs.PuddleWorld(), envs.PuddleWorld(slowing=False), envs.PuddleWorld(drift=0.45)]
BUILT_IN += [envs.Acrobot(), envs.Acrobot(rotate=True), envs.Dam(), envs.CartPole()]


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")
@pytest.mark.parametrize("env", BUILT_IN, ids=lambda env: type(env).__name__)
def test_gymnasiums_checker_passes(env):
    check_env(env, skip_render_check=True)


def test_dam_by_hand():
    states, releases = np.array([[340.0, 360], [54, 1], [520, 1]]), np.array([7, 30, 0])
    moved, rewards, _ = envs.Dam().transition(states.repeat(4000, 0), releases.repeat(4000), np.random.default_rng(0))
    assert rewards[::4000] == pytest.approx([-0.3 * 10 - 0.7 * 9, -0.7 * 36, -0.3 * 55])
    assert moved.reshape(3, -1, 2).mean(1) == pytest.approx(np.array([[341, 1], [58, 2], [508, 2]]), abs=0.1)


@pytest.mark.parametrize(("ours", "name"), [(envs.CartPole(), "CartPole-v1"), (envs.Acrobot(), "Acrobot-v1")])
def test_dynamics_match_gymnasiums(ours, name):
    rng, theirs = np.random.default_rng(0), gym.make(name).unwrapped
    theirs.AVAIL_TORQUE = [-2.0, 2.0, 0.0]
    states, actions = rng.uniform(-1, 1, (60, 4)) * (0.3 if name == "CartPole-v1" else 3), rng.integers(2, size=60)
    moved, _, ended = ours.transition(states, actions, rng)
    for state, action, following, done in zip(states, actions, moved, ended, strict=True):
        theirs.reset()
        theirs.state = state
        assert theirs.step(int(action))[2] == done
        np.testing.assert_allclose(theirs.state, following, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "kind", "sources", "noise"),
    [
        ("puddle", envs.PuddleWorld, puddle.SOURCES, [0.15, 0.3, 0.3]),
        ("acrobot", envs.Acrobot, acrobot.SOURCES, 1e-4),
        ("dam", envs.Dam, dam.SOURCES, [1e-4, 2.9, 1e-9]),
    ],
)
def test_sources_reproduce_the_papers_samples(public_data, name, kind, sources, noise):
    for number, facts in enumerate(sources, 1):
        task = mftorch.Task(kind(**facts), target=public_data / "iwfqi-sources" / f"{name}_{number}.csv")
        theirs = task.target
        ours = task.high.step_batch(theirs.states, theirs.actions, np.random.default_rng(0))
        gaps = np.c_[ours.rewards - theirs.rewards, task.layout.difference(ours.next_states, theirs.next_states)]
        assert (np.sqrt((gaps**2).mean(0)) < noise).all()


def test_a_wrapped_or_subclassed_built_in_is_stepped_through_the_users_code():
    class Paid(envs.PuddleWorld):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, 7.0, *rest

    for env in (Paid(), gym.wrappers.TransformReward(envs.PuddleWorld(), lambda _: 7.0)):
        simulator = mftorch.Task(envs.PuddleWorld(), low=env).simulators[0]
        assert simulator.sample(np.ones((2, 2)), np.zeros(2, int), np.random.default_rng(0)).rewards.tolist() == [7, 7]


@pytest.mark.parametrize(
    "name",
    ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1", "Taxi-v4", "CliffWalking-v1", "FrozenLake-v1"],
)
def test_gymnasiums_environments_start_from_a_chosen_state(name):
    options = {"is_slippery": False} if "Lake" in name else {}
    high, low = (gym.make(name, **options) for _ in range(2))
    task, rng = (
        mftorch.Task(high, low, horizon=30, action_levels=3 if "Pend" in name else None),
        np.random.default_rng(0),
    )
    real = task.high.episodes(lambda states: np.ones((len(states), len(task.actions))), 3, rng)
    repeated = task.simulators[0].sample(real.states, real.actions, rng)
    for field in ("next_states", "rewards", "terminated"):
        np.testing.assert_allclose(getattr(repeated, field), getattr(real, field), atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["puddle", "acrobot", "dam", "cartpole"])
def test_episodes_on_tensors_score_as_those_on_arrays(name, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    task, rng = getattr(envs, f"{name}_task")(horizon=30), np.random.default_rng(0)
    learner = FQI(task, Network(steps=5, width=8, centres=10), device=device, fill=0, iterations=12).learn(episodes=2)
    arrays = task.scores(task.high.episodes(learner.greedy(), 900, rng, test=True))
    tensors = task.scores(scoring_episodes(task.high, learner.values.of_tensor, 900, rng, learner.device))
    assert len(tensors) == 900 == len(learner.evaluate(900))
    assert tensors.mean() == pytest.approx(arrays.mean(), abs=0.2 * arrays.std() + 1e-4)
    assert tensors.std() == pytest.approx(arrays.std(), rel=0.3, abs=0.1)
