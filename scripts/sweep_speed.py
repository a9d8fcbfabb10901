"""The wall time of one 20-seed comparison on one core and on two. Run it on an idle machine.

python scripts/sweep_speed.py [name=value ...]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMPARISON = ["compare", "env=puddle_drift", "budget.episodes=1", "compare.seeds=20", *sys.argv[1:]]

seconds, tables = [], []
for cores, launcher in (("0", "basic"), ("0,1", "joblib")):
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-m", "mftorch", *COMPARISON, f"hydra/launcher={launcher}", f"hydra.sweep.dir={folder}"]
        started = time.perf_counter()
        subprocess.run(["taskset", "-c", cores, *line], check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - started)
        tables.append(Path(folder, "report", "table.csv").read_text())
assert tables[0] == tables[1], "the launchers disagree"
print(f"One core {seconds[0]:.0f} s, two cores {seconds[1]:.0f} s: {seconds[0] / seconds[1]:.2f} times faster.")
