"""CPU seconds and peak memory of IW-FQI's first round, every GP included, through the command line and Python.

python scripts/first_round_cost.py DATA_FOLDER
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from learning import FIRST_BATCH, FIRST_SEED, first_batch

PYTHON = """
import sys, time, mftorch
from mftorch import IWFQI, envs
name, sources, episodes = sys.argv[1], sys.argv[2], int(sys.argv[3])
started = time.process_time()
IWFQI(getattr(envs, f"{name}_task")(sources=sources), seed=int(sys.argv[4]), round_episodes=episodes).learn(episodes)
print(f"{time.process_time() - started:.1f}")
"""


def measured(*arguments: object) -> tuple[str, float, float]:
    """What a new Python process prints, its CPU seconds, and its peak memory in GB."""
    single = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True, env=single
    ) as child:
        printed = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return printed.strip(), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20


if __name__ == "__main__":
    data = Path(sys.argv[1])
    for name, episodes in FIRST_BATCH.items():
        alone, _, _ = measured("-c", PYTHON, name, data / "iwfqi-sources" / f"{name}_*.csv", episodes, FIRST_SEED)
        with tempfile.TemporaryDirectory() as folder:
            options = [*first_batch(name, data), f"seed={FIRST_SEED}", f"hydra.run.dir={folder}", "progress=false"]
            _, whole, memory = measured("-m", "mftorch", *options)
        print(f"{name}: the round {alone} CPU s; the whole command {whole:.1f} CPU s and {memory:.2f} GB", flush=True)
