"""Learn to run Folsom Lake from two years of its records, with and without its mass balance and the other sites.

    python -m scripts.logs.reservoirs FOLDER [--gamma 0.997] [--pairs 2004 2014]

FOLDER holds FOL.csv, ORO.csv, SHA.csv and folsom_demand.txt; scripts/logs/reservoirs_model.py says where they come
from. Each pair's costs are added to a file in outputs/, and a pair that is there already is not run again.
"""

import json
import time
import warnings
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import mftorch
from mftorch.estimators.intervals import mean_interval
from scripts.logs.reservoirs_model import GAMMA, WATER_YEARS, Folsom
from scripts.logs.reservoirs_planning import plan

OURS, RULE, GUARDED = "IW-FQI", "Flood rule", "IW-FQI without equations, with the flood rule as controller"
WEEK = {"hold": 7}  # without equations, one day's release moves the lake too little to be seen


def methods(folsom, year):
    """For each name, whether the other sites lend, and a function from the years that they lend to a policy."""

    def learned(kind, task, **settings):
        return lambda lent: kind(folsom.task(year, lent, **task), seed=year, **settings).fit().predict

    def rule(observation):
        return folsom.release_demand_and_floods(observation[None])[0]

    known = {"dynamics": folsom.balance}
    planners = {
        OURS: (True, learned(mftorch.IWFQI, known)),
        "IW-FQI, sources scaled by capacity alone": (True, learned(mftorch.IWFQI, known, correct=False, weigh=False)),
        "FQI, Folsom's inflows alone": (False, learned(mftorch.FQI, known)),
        "Dynamic programming, with the other sites": (True, lambda lent: plan(folsom, year, lent)),
        "Dynamic programming, Folsom's inflows alone": (False, lambda lent: plan(folsom, year, lent)),
    }
    others = {
        "Hedged rule": (False, lambda _: folsom.hedge),
        "Recorded operation": (False, lambda _: None),
        RULE: (False, lambda _: folsom.release_demand_and_floods),
        GUARDED: (True, learned(mftorch.IWFQI, WEEK | {"controller": rule})),
        "FQI without equations or a controller": (False, learned(mftorch.FQI, WEEK)),
    }
    return planners | others if folsom.gamma == GAMMA else planners


def trial(folsom, year):
    """The sites share their weather. So the others lend the pair itself and every second other year, the rest are
    scored, and then the halves swap."""
    others = [other for other in WATER_YEARS if other not in (year, year + 1)]
    halves = [([*others[first::2], year, year + 1], others[1 - first :: 2]) for first in range(2)]
    for name, (lends, make) in methods(folsom, year).items():
        for lent, scored in halves if lends else [([], others)]:
            began = time.process_time()
            policy = make(lent)
            row = {"method": name, "pair": year, "seconds": time.process_time() - began}
            yield from (
                row | {"year": one, "cost": cost} for one, cost in folsom.yearly_costs(policy, year)[scored].items()
            )


def spread(values):
    return "{:.1f} ({:.1f} to {:.1f})".format(*mean_interval(np.array(values))) if len(values) > 1 else ""


def summarise(results):
    pairs, years = (results.pivot_table("cost", key, "method", sort=False) for key in ("pair", "year"))
    print("\n| Method | Cost a year | Worst pair | Minus IW-FQI's, over pairs | Over years | Longest fit, CPU s |")
    print("|---" * 6 + "|")
    for name, seconds in results.groupby("method", sort=False)["seconds"].max().items():
        gaps = " | ".join("" if name == OURS else spread(costs[name] - costs[OURS]) for costs in (pairs, years))
        print(f"| {name} | {pairs[name].mean():.1f} | {pairs[name].max():.1f} | {gaps} | {seconds:.0f} |")
    if GUARDED in pairs:
        gaps = [spread(costs[GUARDED] - costs[RULE]) for costs in (pairs, years)]
        print(f"\n{GUARDED}, minus that rule: {gaps[0]} over pairs, and {gaps[1]} over years.")


def main():
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gamma", type=float, default=GAMMA, help="a day's discount, for the methods with equations")
    parser.add_argument("--pairs", type=int, nargs="+", default=WATER_YEARS[:-1], help="their first water years")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "No data holds|The logs cannot show", mftorch.MftorchWarning)
    folsom, path = Folsom(options.folder, options.gamma), Path("outputs", f"reservoirs_{options.gamma:.4f}.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    done = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    for year in options.pairs:
        if year not in (rows[0]["pair"] for rows in done):
            done.append(rows := list(trial(folsom, year)))
            with path.open("a") as file:
                print(json.dumps(rows), file=file)
            means = pd.DataFrame(rows).groupby("method", sort=False)["cost"].mean()
            print(f"{year}-{year + 1}:", *means.round(1), flush=True)
    summarise(pd.DataFrame([row for rows in done for row in rows]))
    print(f"{time.process_time():.0f} CPU seconds.")


if __name__ == "__main__":
    main()
