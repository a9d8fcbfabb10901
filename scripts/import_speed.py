"""CPU seconds and peak memory for importing a million rows, each in a process of its own.

python scripts/import_speed.py
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SITES, HOURS = 10, 100_000


def write(folder):
    import numpy as np
    import pandas as pd

    rng, size = np.random.default_rng(0), SITES * HOURS
    logs = pd.DataFrame({name: rng.uniform(0, 900, size).round(3) for name in ("level", "inflow", "action", "reward")})
    logs["site"] = np.tile([f"Lake {number}" for number in range(SITES)], HOURS)
    logs["time"] = pd.date_range("2000-01-01", periods=HOURS, freq="h").repeat(SITES)
    logs.to_csv(folder / "series.csv", index=False)
    logs.to_parquet(folder / "series.parquet")
    shuffled = logs.sample(frac=1, random_state=0)
    shuffled.to_csv(folder / "series_european.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M")
    logs.assign(site="one", time=pd.date_range("2000-01-01", periods=size, freq="min")).to_csv(
        folder / "series_one_site.csv", index=False, date_format="%m/%d/%Y %H:%M"
    )
    steps = logs.drop(columns=["site", "time"]).assign(next_level=logs["level"], next_inflow=logs["inflow"])
    steps.assign(terminated=0).to_csv(folder / "transitions.csv", index=False)


def read(path):
    import mftorch

    if path.name.startswith("series"):
        columns = {name: name for name in ("site", "time", "action", "reward")}
        count = sum(
            map(
                len,
                mftorch.read_logs(path, **columns, state=["level", "inflow"], season="year", action_levels=8).values(),
            )
        )
    else:
        count = len(mftorch.read_transitions(path))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"| {path.name} | {count:,} | {time.process_time():.1f} | {peak:.0f} |")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        {"write": write, "read": read}[sys.argv[1]](Path(sys.argv[2]))
    else:
        print("| File | Transitions | CPU seconds | MB |\n|---|---|---|---|", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, __file__, "write", folder], check=True)
            for path in sorted(Path(folder).iterdir()):
                subprocess.run([sys.executable, __file__, "read", path], check=True)
