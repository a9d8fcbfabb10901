"""Learn to run a home battery from 60 days of made-up hourly records, and compare with the true optimum.

    python -m scripts.logs.battery [FIRST_SEED] [SEEDS] [SOLVER]

A seed picks the records as well as the learner's random numbers. Each policy is scored on the 300 days that follow,
in the true system. That loses charge as it stands, which the learner's equations leave out.
"""

import sys
import time

import numpy as np
import pandas as pd
import torch
from scipy import stats

import mftorch
from mftorch.estimators.intervals import mean_interval

CAPACITY, EFFICIENCY, LEAK, WEAR, EXPORT = 10.0, 0.95, 0.002, 0.01, 0.3  # kWh; one way; an hour; a kWh; of the price
POWERS = np.array([-3, -2, -1, -0.5, 0, 1, 2, 3])  # kW into the battery
TRAINED, SCORED, GAMMA = 60, 300, 0.99
HOURS = np.arange(24)
USUAL_PRICE = 0.16 + 0.2 * np.exp(-(((HOURS - 19) / 2.5) ** 2)) + 0.08 * np.exp(-(((HOURS - 8) / 2) ** 2))
USUAL_LOAD = 0.8 + 1.4 * np.exp(-(((HOURS - 19) / 3) ** 2)) - 2 * np.exp(-(((HOURS - 12.5) / 3) ** 2))  # less solar
MEMORIES, SPREADS = np.array([0.9, 0.8]), np.array([0.3, 0.6])  # of the log of the price, and of the load


def flow(charge, power):
    """The power that the battery can take or give, and its next charge."""
    power = np.clip(power, -charge * EFFICIENCY, (CAPACITY - charge) / EFFICIENCY)
    return power, charge + np.where(power > 0, power * EFFICIENCY, power / EFFICIENCY)


def cost(price, load, power):
    return price * np.maximum(load + power, EXPORT * (load + power)) + WEAR * np.abs(power)


def balance(steps):
    power, charge = flow(steps["charge"].to_numpy(), steps["action"].to_numpy())
    return {"charge": charge, "action": power}


def reward(steps):
    return -cost(*(steps[name].to_numpy() for name in ("price", "load", "action")))


def self_consumption(observation):
    """Store what the panels have left over, and cover the load from that."""
    return np.clip(-observation[2], -3, 3)


def time_of_use(observation):
    """Fill up around noon and at night, and cover the load in the two peaks."""
    hour = observation[3]
    return 2 if 11 <= hour < 16 else 1 if 2 <= hour < 5 else self_consumption(observation) if hour >= 6 else 0


def inputs(days, rng):
    """The price, the load and the hour of each row."""
    departures, hours = [rng.normal(size=2)], np.tile(HOURS, days)
    for noise in rng.normal(size=(len(hours) - 1, 2)):
        departures.append(MEMORIES * departures[-1] + np.sqrt(1 - MEMORIES**2) * noise)
    price, load = (SPREADS * departures).T
    return np.c_[USUAL_PRICE[hours] * np.exp(price), USUAL_LOAD[hours] + load, hours]


def operate(policy, rows):
    """The charge and the power in each row."""
    charge, record = CAPACITY / 2, []
    for row in rows:
        power, after = flow(charge, policy(np.r_[charge, row]))
        record.append((charge, power))
        charge = after * (1 - LEAK)
    return np.array(record).T


def optimum():
    """Value iteration with the true distributions, as chains of 21 levels each (Tauchen, 1986), and 81 charges."""
    levels, charges = np.linspace(-3, 3, 21), np.linspace(0, CAPACITY, 81)
    edges = np.r_[-np.inf, (levels[1:] + levels[:-1]) / 2, np.inf]
    chains = [np.diff(stats.norm.cdf(edges, m * levels[:, None], np.sqrt(1 - m**2))) for m in MEMORIES]

    def ahead(onward, charge):
        place = charge * (1 - LEAK) / charges[1]
        below = np.minimum(place.astype(int), len(charges) - 2)
        return GAMMA * (onward[..., below] * (1 + below - place) + onward[..., below + 1] * (place - below))

    power, after = flow(charges[:, None], POWERS)
    values, onward = np.zeros((len(levels), len(levels), len(charges))), [None] * 24
    for hour in list(HOURS[::-1]) * 8:
        onward[hour] = np.einsum("ij,kl,jlc->ikc", *chains, values, optimize=True)
        price, load = USUAL_PRICE[hour] * np.exp(SPREADS[0] * levels), USUAL_LOAD[hour] + SPREADS[1] * levels
        values = (cost(price[:, None, None, None], load[:, None, None], power) + ahead(onward[hour], after)).min(-1)

    def policy(observation):
        charge, price, load, hour = *observation[:3], int(observation[3])
        departures = np.array([np.log(price / USUAL_PRICE[hour]), load - USUAL_LOAD[hour]]) / SPREADS
        power, after = flow(charge, POWERS)
        nearest = tuple(np.abs(departures[:, None] - levels).argmin(1))
        return POWERS[(cost(price, load, power) + ahead(onward[hour][nearest], after)).argmin()]

    return policy


def task(rows, **options):
    """The records of a battery that was run for self-consumption."""
    charge, power = operate(self_consumption, rows)
    times = pd.date_range("2024-01-01", periods=len(rows), freq="h")
    records = pd.DataFrame({"time": times, "charge": charge, "price": rows[:, 0], "load": rows[:, 1], "power": power})
    columns = {"time": "time", "state": ["charge", "price", "load"], "action": "power", "exogenous": ["price", "load"]}
    return mftorch.LogsTask(
        records, **columns, reward=reward, season="day", action_levels=POWERS.tolist(), gamma=GAMMA, **options
    )


def trial(seed, best, solver):
    past, future = np.split(inputs(TRAINED + SCORED, np.random.default_rng(seed)), [24 * TRAINED])
    began = time.process_time()
    learner = mftorch.FQI(task(past, dynamics=balance), seed=seed, solver=solver).fit()
    seconds = time.process_time() - began
    policies = {
        "Dynamic programming with the true distributions": best,
        "FQI with the equations": learner.predict,
        "Time-of-use rule": time_of_use,
        "Self-consumption, as recorded": self_consumption,
        "No battery": lambda observation: 0,
    }
    costs = {name: cost(*future.T[:2], operate(rule, future)[1]).sum() / SCORED for name, rule in policies.items()}
    print(f"seed {seed}, fitted in {seconds:.0f} s:", *(f"{value:.3f}" for value in costs.values()), flush=True)
    return costs


def main(first_seed=100, seeds=10, solver=None):
    torch.set_num_threads(1)
    best = optimum()
    costs = pd.DataFrame([trial(seed, best, solver) for seed in range(int(first_seed), int(first_seed) + int(seeds))])
    least, none = costs.iloc[:, 0], costs.iloc[:, -1]
    print("\n| Method | Cost a day | Above the optimum, % | Worst seed, % | Share of the optimum's saving, % |")
    print("|---" * 5 + "|")
    for name, own in costs.items():
        above, saved = 100 * (own / least - 1), 100 * (none - own) / (none - least)
        spread = "{:.1f} ({:.1f} to {:.1f})".format(*mean_interval(above.to_numpy()))
        print(f"| {name} | {own.mean():.2f} | {spread} | {above.max():.1f} | {saved.mean():.0f} |")
    print(f"{time.process_time():.0f} CPU seconds.")


if __name__ == "__main__":
    main(*sys.argv[1:])
