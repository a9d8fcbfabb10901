"""Learn to run Folsom Lake from two years of its records, with and without those of Shasta and Oroville.

    python scripts/reservoirs.py FOLDER [FIRST_SEED] [SEEDS]

FOLDER holds FOL.csv, ORO.csv, SHA.csv and folsom_demand.txt; reservoirs_model.py says where they come from. A seed
picks the two years as well as the learner's random numbers, and 19 seeds in a row try every pair once.
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from reservoirs_model import DAYS, GAMMA, WATER_YEARS, Folsom

import mftorch
from mftorch.estimators.intervals import mean_interval

SOURCES = ["ORO", "SHA"]
LEARNERS = {
    "IW-FQI": (mftorch.IWFQI, SOURCES, {}),
    "Pooling": (mftorch.IWFQI, SOURCES, {"correct": False, "weigh": False}),
    "No transfer": (mftorch.FQI, [], {}),
}
WEEKS = 60  # after which the discount leaves 0.2% of a return


def replayed_gain(folsom, policy, first_year):
    """What the offline estimate aims at: the discounted gain over the record, from the held-out weeks' states."""
    starts = np.flatnonzero((folsom.year < first_year) | (folsom.year > first_year + 1))[::DAYS]
    saved = folsom.replay(None, starts, WEEKS * DAYS) - folsom.replay(policy, starts, WEEKS * DAYS)
    return float((saved @ GAMMA ** np.arange(WEEKS).repeat(DAYS)).mean())


def trial(folsom, seed):
    """Each method's yearly cost, and IW-FQI's gain as estimated offline and as replayed."""
    year = WATER_YEARS[seed % (len(WATER_YEARS) - 1)]
    learners = {
        name: kind(folsom.task(year, sources), seed=seed, **options).fit()
        for name, (kind, sources, options) in LEARNERS.items()
    }
    policies = {name: learner.predict for name, learner in learners.items()} | {
        "Release the demand": folsom.release_demand,
        "Release the demand, and all above the flood limit": folsom.release_demand_and_floods,
        "Recorded operation": None,
    }
    costs = {name: folsom.yearly_cost(policy, year) for name, policy in policies.items()}
    offline = mftorch.evaluate_offline(learners["IW-FQI"], learners["IW-FQI"].task.held_out)
    gain = replayed_gain(folsom, policies["IW-FQI"], year)
    print(f"seed {seed}, {year}-{year + 1}:", *(f"{cost:.0f}" for cost in costs.values()), end="; ")
    print(f"replayed gain {gain:.1f}, fitted {offline.guess:.1f}, {offline.unknown:.0%} without data", flush=True)
    if offline.gain is not None:
        print(f"  offline answer: {offline.gain}")
    return costs, offline, gain


def spread(values):
    return "{:.0f} ({:.0f} to {:.0f})".format(*mean_interval(np.array(values)))


def main(folder, first_seed=100, seeds=20):
    torch.set_num_threads(1)
    # Two years alone never hold the largest releases.
    warnings.filterwarnings("ignore", "No data holds", mftorch.MftorchWarning)
    folsom, first = Folsom(Path(folder)), int(first_seed)
    costs, offline, gains = zip(*(trial(folsom, seed) for seed in range(first, first + int(seeds))), strict=True)
    print(
        "\n| Method | Cost a year | Worst seed | Minus IW-FQI's | Seeds on which IW-FQI is lower |\n" + "|---" * 5 + "|"
    )
    ours = np.array([row["IW-FQI"] for row in costs])
    for name in costs[0]:
        theirs = np.array([row[name] for row in costs])
        paired = "|" if name == "IW-FQI" else f"{spread(theirs - ours)} | {(ours < theirs).sum()}"
        print(f"| {name} | {spread(theirs)} | {theirs.max():.0f} | {paired} |")
    answered = [(found.gain, gain) for found, gain in zip(offline, gains, strict=True) if found.refusal is None]
    held = sum(found.low <= gain <= found.high for found, gain in answered)
    guesses = [found.guess for found in offline]
    print(
        f"\nOffline evaluation answered on {len(answered)} seeds, and {held} of its intervals held the replayed gain."
    )
    print(f"Gain over the record: replayed {spread(gains)}, fitted without the refusal {spread(guesses)}.")
    print(f"Mean distance between the two: {np.abs(np.subtract(guesses, gains)).mean():.0f}.")
    print(f"{time.process_time():.0f} CPU seconds.")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
