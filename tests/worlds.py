"""Tiny environments whose right answers can be worked out."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import mftorch


def quick(kind, task, **settings):
    """A learner with a small network and few cheap steps."""
    small = {"low_steps": 1500} if hasattr(kind.Settings, "low_steps") else {}
    small |= {"fill": 1500} if issubclass(kind, mftorch.FQI) else {}
    return kind(task, q=settings.pop("q", None) or mftorch.Auto(steps=15, width=16, centres=40), **small | settings)


class Counted(gym.Env):
    """Counts its steps, starts from a requested state, and ends an episode after `limit` steps."""

    limit = 10
    steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.state = 0, options["state"] if options and "state" in options else self.start()
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps, self.time = self.steps + 1, self.time + 1
        self.state, reward, terminated = self.move(self.state, action)
        return self.state, reward, terminated, self.time >= self.limit, {}


class Chain(Counted):
    """A Markov decision process from its (S, A, S) probabilities and (S, A) rewards, for gamma 0.8."""

    def __init__(self, moves, rewards, limit=10):
        self.moves, self.rewards, self.limit = np.array(moves, float), np.array(rewards, float), limit
        self.observation_space, self.action_space = map(spaces.Discrete, self.rewards.shape)

    def start(self):
        return int(self.np_random.integers(len(self.moves)))

    def move(self, state, action):
        following = int((self.moves[state, action].cumsum() < self.np_random.random()).sum())
        return following, self.rewards[state, action], False

    def optimal_values(self, gamma=0.8):
        values = np.zeros_like(self.rewards)
        for _ in range(300):
            values = self.rewards + gamma * self.moves @ values.max(1)
        return values


def slippery(success):
    """State 2 pays. Action 1 moves toward it with probability `success`, and action 0 does otherwise."""
    moves = np.zeros((3, 2, 3))
    for state in range(3):
        for action, chance in enumerate((1 - success, success)):
            moves[state, action, min(state + 1, 2)] += chance
            moves[state, action, max(state - 1, 0)] += 1 - chance
    return Chain(moves, [[0, 0], [0, 0], [1, 1]])


class Line(Counted):
    """Stay near `goal` on a line, moving 0.2 left or right. Observations are `scale * x + shift`."""

    action_space = spaces.Discrete(2)

    def __init__(self, goal=0.5, push=0.2, noise=0.02, scale=1.0, shift=0.0, pay=1.0):
        self.goal, self.push, self.noise, self.scale, self.shift, self.pay = goal, push, noise, scale, shift, pay
        self.observation_space = spaces.Box(shift - scale, shift + scale, (1,), np.float64)

    def start(self):
        return self.observe(self.np_random.uniform(-1, 1))

    def observe(self, x):
        return self.scale * np.reshape(x, (-1, 1) if np.ndim(x) else 1) + self.shift

    def move(self, state, action):
        x = (state[0] - self.shift) / self.scale
        x = np.clip(x + self.push * (2 * action - 1) + self.noise * self.np_random.normal(), -1, 1)
        return self.observe(x), -self.pay * abs(x - self.goal), False

    def solved_by(self, learner):
        """Whether the policy heads for the goal from both sides."""
        x = np.r_[np.linspace(-0.8, self.goal - 0.25, 8), self.goal + 0.25, self.goal + 0.35]
        return np.array_equal(learner.predict(self.observe(x)), (self.goal - x) * self.push > 0)


def logs(env, count, seed=0, **named):
    """Single steps of uniform actions from the environment's starts."""
    rng, rows = np.random.default_rng(seed), []
    env.reset(seed=seed)
    for _ in range(count):
        state, action = env.reset()[0], int(rng.integers(env.action_space.n))
        following, reward, terminated, *_ = env.step(action)
        rows.append((state, action, reward, following, terminated))
    return mftorch.Transitions(*map(list, zip(*rows, strict=True)), **named)


def line_task(**changes):
    parts = {"high": Line(), "low": Line(push=0.15), "sources": [logs(Line(push=0.15), 200)], "gamma": 0.8}
    return mftorch.Task(**parts | changes)


LEARNERS = [mftorch.FQI, mftorch.IWFQI, mftorch.MC, mftorch.MFMC]


class Boiler(Counted):
    """Its Dict lists the temperature first, and sorts it last. Action 1 pays where the level is above 5."""

    observation_space = spaces.Dict(temperature=spaces.Box(0, 400, (1,), float), level=spaces.Box(0, 10, (1,), float))
    action_space = spaces.Discrete(2)

    def start(self):
        return {"temperature": self.np_random.uniform(200, 400, 1), "level": self.np_random.uniform(0, 10, 1)}

    def move(self, state, action):
        return self.start(), float(action == (state["level"][0] > 5)), False


def boiler_task(**changes):
    parts = {"observation_names": ["temperature", "level"], "periodic": {"temperature": 400}, "gamma": 0.5}
    return mftorch.Task(Boiler(), **parts | changes)


class Slider(Counted):
    """Bring x to `goal` by pushes from -2 to 2, of which each moves it `gain` times as far. Effort costs a little."""

    observation_space, action_space = spaces.Box(-4, 4, (1,), np.float64), spaces.Box(-2, 2, (1,), np.float32)
    limit = 5

    def __init__(self, gain=0.5, goal=0.0, drift=0.0, noise=0.02):
        self.gain, self.goal, self.drift, self.noise = gain, goal, drift, noise

    def start(self):
        return self.np_random.uniform(-1, 1, 1)

    def move(self, state, action):
        x = min(max(state[0] + self.gain * action[0] + self.drift + self.noise * self.np_random.normal(), -4), 4)
        return np.array([x]), -((x - self.goal) ** 2) - 0.1 * action[0] ** 2, False

    def riccati(self, gamma):
        """With no drift and the goal at 0, the value is -p x² and the best push is -k x."""
        p = 0.0
        for _ in range(200):
            weight = 1 + gamma * p
            k = weight * self.gain / (weight * self.gain**2 + 0.1)
            p = weight * (1 - self.gain * k) ** 2 + 0.1 * k**2
        return p, k


def unsettable(kind):
    """The same environment, with a reset that takes no notice of a requested state."""

    class Unsettable(kind):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)

    return Unsettable


def score(env, policy, episodes=20):
    total = 0.0
    for seed in range(episodes):
        observation, ended = env.reset(seed=10**6 + seed)[0], False
        while not ended:
            observation, reward, *flags, _ = env.step(policy(observation))
            total, ended = total + reward, any(flags)
    return total / episodes
