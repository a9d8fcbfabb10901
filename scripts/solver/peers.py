"""The CPU time that Stable-Baselines3 needs to reach a return, with the settings of RL Baselines3 Zoo 2.9.2.

    pip install ".[mujoco,box2d]" stable-baselines3==2.9.2
    python -m scripts.solver.peers

Each run is kept in peers.jsonl, where scripts/solver/benchmark.py finds it, and only missing runs are made. Times
compare only on one machine, so that script takes the steps from here, and times each peer's step itself.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from scripts.solver.rule import FIRST_SEED, PEER_RUNS, PEER_SECONDS, PEER_SEEDS, Records, Stopwatch

_WIDE = {"log_std_init": -2, "ortho_init": False, "activation_fn": torch.nn.ReLU, "net_arch": [256, 256]}
_PPO = ("n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "learning_rate", "ent_coef", "clip_range")
_PPO += ("max_grad_norm", "vf_coef", "policy_kwargs")  # type: ignore[assignment]
_DQN = {"learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000, "learning_starts": 0, "train_freq": 4}
_DQN |= {"target_update_interval": 250, "gradient_steps": -1, "exploration_fraction": 0.12}
_DQN |= {"exploration_final_eps": 0.1, "policy_kwargs": {"net_arch": [256, 256]}}


def _ppo(*values: Any) -> dict[str, Any]:
    return dict(zip(_PPO, values, strict=True))


# The class, its options, the copies of the environment, whether they are normalised, and the schedules' total steps
ZOO: dict[tuple[str, str], tuple[Any, dict[str, Any], int, bool, int]] = {
    ("LunarLander-v3", "PPO"): (PPO, _ppo(1024, 64, 4, 0.999, 0.98, 3e-4, 0.01, 0.2, 0.5, 0.5, {}), 16, False, 10**6),
    ("LunarLander-v3", "DQN"): (DQN, _DQN, 1, False, 10**5),
    ("Hopper-v5", "PPO"): (
        PPO,
        _ppo(512, 32, 5, 0.999, 0.99, 9.80828e-5, 0.00229519, 0.2, 0.7, 0.835671, _WIDE),
        *(1, True, 10**6),
    ),
    ("HalfCheetah-v5", "PPO"): (
        PPO,
        _ppo(512, 64, 20, 0.98, 0.92, 2.0633e-5, 0.000401762, 0.1, 0.8, 0.58096, _WIDE),
        *(1, True, 10**6),
    ),
    ("Hopper-v5", "SAC"): (SAC, {"learning_starts": 10_000}, 1, False, 10**6),
    ("HalfCheetah-v5", "SAC"): (SAC, {"learning_starts": 10_000}, 1, False, 10**6),
}


_TIMED_STEPS = {"PPO": 16_384, "DQN": 6000, "SAC": 1500}


def zoo_model(name: str, peer: str, seed: int, make: Callable[[], gym.Env] | None = None, copies: int = 0) -> Any:
    """With the settings for the task of this `name`, in that task or in the environments that are made."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    kind, options, usual, normalised, _ = ZOO[name, peer]
    env = make_vec_env(make or name, copies or usual, seed)
    env = VecNormalize(env, gamma=options["gamma"]) if normalised else env
    return kind("MlpPolicy", env, seed=seed, device="cpu", **options)


def greedy(model: Any, observations: Any) -> Any:
    scaling = model.get_vec_normalize_env()
    return model.predict(scaling.normalize_obs(observations) if scaling else observations, deterministic=True)[0]


def pace(name: str, peer: str) -> dict[str, Any]:
    """The CPU seconds of a step once training has begun, and the steps before it does."""
    model = zoo_model(name, peer, FIRST_SEED)
    idle = getattr(model, "learning_starts", 0)
    before, began = model.learn(idle + 1).num_timesteps, time.process_time()
    steps = model.learn(_TIMED_STEPS[peer], reset_num_timesteps=False).num_timesteps - before
    return {"step_seconds": (time.process_time() - began) / steps, "idle_steps": idle}


def race(name: str, peer: str, seed: int) -> dict[str, Any]:
    model, total = zoo_model(name, peer, seed), ZOO[name, peer][4]
    act, watch = partial(greedy, model), Stopwatch(name, time.process_time())

    def goes_on(*_: Any) -> bool:
        watch.look(act)
        return not watch.passed and watch.seconds < PEER_SECONDS

    while goes_on():
        model.learn(total, callback=goes_on, reset_num_timesteps=False)
    return watch.result() | {"steps": model.num_timesteps}


def main() -> None:
    records = Records(PEER_RUNS)
    for seed in range(FIRST_SEED, FIRST_SEED + PEER_SEEDS):
        for name, peer in ZOO:
            if not records.of(task=name, method=peer, seed=seed):
                records.add({"task": name, "method": peer, "seed": seed} | race(name, peer, seed))


if __name__ == "__main__":
    main()
