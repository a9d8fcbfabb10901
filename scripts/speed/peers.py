"""The peers' side of the speed benchmark. Each function runs under a Python that has its library."""

import time
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from scripts.speed.process import rate, serve

type Figures = dict[str, Any]

_TUNING_ROWS = 500
_TOLERANCE = 0.02  # of the mean log-likelihood


def dqn_gradient_steps(width: int, batch: int, seconds: float) -> Figures:
    model = _dqn(gym.make("CartPole-v1"), width, learning_starts=5000)
    model.learn(5000)
    return {"rate": rate(lambda: model.train(100, batch) or 100, seconds)}


def nfq_gradient_steps(width: int, batch: int, seconds: float) -> Figures:
    import d3rlpy

    rng, rows = np.random.default_rng(0), 5000
    states, rewards = rng.normal(size=(rows, 4)).astype(np.float32), rng.normal(size=rows).astype(np.float32)
    data = d3rlpy.dataset.MDPDataset(states, rng.integers(2, size=rows), rewards, np.arange(rows) % 50 == 49)
    network = d3rlpy.models.VectorEncoderFactory([width, width], activation="swish")
    model = d3rlpy.algos.NFQConfig(batch_size=batch, encoder_factory=network).create(device="cpu")
    model.build_with_dataset(data)
    return {"rate": rate(lambda: len([model.update(data.sample_transition_batch(batch)) for _ in range(50)]), seconds)}


def dqn_rollouts(names: list[str], seconds: float) -> Figures:
    """On mftorch's built-in environments, or on a Gymnasium id."""
    import mftorch

    def steps(model: Any) -> int:
        observation = model.env.reset()
        for _ in range(500):
            observation = model.env.step(model.predict(observation, deterministic=True)[0])[0]
        return 500

    figures = {}
    for name in names:
        maker = getattr(mftorch.envs, f"{name}_task", None)
        task = maker() if maker else mftorch.Task(name)
        env = task.high.env
        if not isinstance(env.action_space, gym.spaces.Discrete):
            env = gym.wrappers.TransformAction(env, task.actions.decode, gym.spaces.Discrete(len(task.actions)))
        figures[name] = rate(partial(steps, _dqn(env)), seconds)
    return figures


def predictions(task: str, solver: str, seconds: float) -> Figures:
    from stable_baselines3 import PPO

    env = gym.make(task)
    model, observation = PPO("MlpPolicy", env, device="cpu") if solver == "ppo" else _dqn(env), env.reset(seed=0)[0]
    return {"rate": rate(lambda: len([model.predict(observation, deterministic=True) for _ in range(100)]), seconds)}


def sklearn_weights(likelihood: float, most: int) -> Figures:
    """An exact GP on all the rows would need 34 GB for its kernel matrix. This takes the fewest rows, up to `most`,
    that reach `likelihood`, tunes on at most 500 of them, and does not count the search."""
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

    from mftorch.estimators.weights import Belief, log_normal, log_weight

    data = dict(np.load("gp.npz"))

    def tuned(name: str, rows: int) -> list[Any]:
        kernel = ConstantKernel() * Matern(np.ones(3), nu=2.5) + WhiteKernel(0.01, (1e-6, 1))
        return [GaussianProcessRegressor(kernel).fit(data[f"{name}_x"][:rows], y) for y in data[f"{name}_y"][:rows].T]

    def refitted(models: list[Any], rows: int) -> list[Any]:
        pairs = zip(models, data["source_y"][:rows].T, strict=True)
        return [GaussianProcessRegressor(gp.kernel_, optimizer=None).fit(data["source_x"][:rows], y) for gp, y in pairs]

    def belief(models: list[Any], inputs: np.ndarray) -> Belief:
        parts = np.array_split(inputs, 1 + len(inputs) // 2000)
        mean, spread = np.stack([np.hstack([gp.predict(x, return_std=True) for x in parts]) for gp in models], -1)
        noise = np.array([gp.kernel_.k2.noise_level for gp in models])
        return Belief(mean, (spread**2 - noise).clip(0), noise)

    rows, tuning = 125, 0.0
    while True:
        if rows <= _TUNING_ROWS:
            started = time.process_time()
            kernels = tuned("source", rows)
            tuning = time.process_time() - started
        test = belief(refitted(kernels, rows), data["test_x"])
        reached = log_normal(data["test_y"], test.mean, test.variance + test.noise).mean()
        if reached >= likelihood - _TOLERANCE or 2 * rows > most:
            break
        rows *= 2
    started = time.process_time()
    models = tuned("target", _TUNING_ROWS), refitted(kernels, rows)
    log_weight(data["source_y"], *(belief(gps, data["source_x"]) for gps in models))
    return {"seconds": tuning + time.process_time() - started, "likelihood": reached, "rows": rows}


def _dqn(env: gym.Env, width: int = 64, **options: Any) -> Any:
    from stable_baselines3 import DQN
    from torch import nn

    network = {"net_arch": [width, width], "activation_fn": nn.SiLU, "optimizer_kwargs": {"fused": True}}
    return DQN("MlpPolicy", env, policy_kwargs=network, buffer_size=10_000, seed=0, device="cpu", **options)


if __name__ == "__main__":
    serve(globals())
