"""Seconds for a first round on each device. The source models are fitted within it.

python scripts/devices.py
"""

import time

import torch

import mftorch
from mftorch import envs

torch.set_num_threads(1)
CASES = {"IW-FQI, dam": (mftorch.IWFQI, envs.dam_task), "MFMC, puddle": (mftorch.MFMC, envs.puddle_task)}
for device in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]:
    mftorch.FQI(envs.puddle_task(), device=device).learn(episodes=1)  # loads the libraries
    for name, (kind, task) in CASES.items():
        started = time.perf_counter()
        learner = kind(task(), seed=1000, device=device).learn(episodes=1)
        seconds = time.perf_counter() - started
        print(f"{name}, {device}: {seconds:.1f} s, return {learner.evaluate(100).mean():.1f}", flush=True)
