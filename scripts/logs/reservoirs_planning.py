"""Stochastic dynamic programming for Folsom Lake as a hydrologist would write it, with none of mftorch's code."""

import numpy as np
import pandas as pd

from scripts.logs.reservoirs_model import ACRE_FEET, CAPACITY, RELEASES

STORAGES = np.linspace(0, CAPACITY["FOL"], 79)
EDGES = np.geomspace(500, 50_000, 13)  # between the classes of inflow
WINDOW = 15  # days either side, whose changes of class are counted


def inflows(folsom, first_year, lent):
    """The day, its inflow and the next day's: Folsom's two years, and the other sites' `lent` years scaled by the
    ratio of the mean inflows in those two."""
    own, parts = np.isin(folsom.year, (first_year, first_year + 1)), []
    for site in CAPACITY if lent else ["FOL"]:
        flow = pd.read_csv(folsom.folder / f"{site}.csv")[f"{site}_INFLOW_CFS"].to_numpy(float)
        flow = flow * folsom.inflow[own].mean() / flow[own].mean()
        used = own if site == "FOL" else np.isin(folsom.year, lent)
        parts.append(np.c_[folsom.day[:-1], flow[:-1], flow[1:]][used[:-1] & used[1:]])
    return np.concatenate(parts).T


def plan(folsom, first_year, lent):
    """The policy, on a Markov chain of inflow classes for each day."""
    days, flows, following = inflows(folsom, first_year, lent)
    classes, after = np.searchsorted(EDGES, flows), np.searchsorted(EDGES, following)
    seen = np.unique(after)
    means = np.array([following[after == one].mean() for one in seen])
    evaporation = folsom.evaporation[np.isin(folsom.year, (first_year, first_year + 1))].mean()
    water = np.maximum(STORAGES[:, None, None] + (means - evaporation) * ACRE_FEET, 0)
    releases = np.clip(np.array(RELEASES)[:, None], (water - CAPACITY["FOL"]) / ACRE_FEET, water / ACRE_FEET)
    left, chains = water - releases * ACRE_FEET, []
    for day in range(1, 366):
        near = np.abs((days - day + 182) % 365 - 182) <= WINDOW
        counts = np.zeros((len(EDGES) + 1, len(seen)))
        np.add.at(counts, (classes[near], np.searchsorted(seen, after[near])), 1)
        met = np.flatnonzero(counts.any(1))  # a class that these days never had takes after the nearest that they did
        counts = counts[met[np.abs(np.arange(len(counts))[:, None] - met).argmin(1)]]
        chains.append(counts / counts.sum(1, keepdims=True))
    worth, costs = (
        np.zeros((len(STORAGES), len(EDGES) + 1)),
        np.zeros((365, len(STORAGES), len(RELEASES), len(EDGES) + 1)),
    )
    for day in list(range(364, -1, -1)) * 3:
        onward = np.stack([np.interp(left[..., place], STORAGES, worth[:, one]) for place, one in enumerate(seen)], -1)
        costs[day] = (folsom.cost(STORAGES[:, None, None], day + 1, releases) + folsom.gamma * onward) @ chains[day].T
        worth = costs[day].min(1)

    def policy(observations):
        storage, inflow, day = observations.T
        place = np.clip(storage / STORAGES[1], 0, len(STORAGES) - 1.001)
        day, below, kind = np.minimum(day.astype(int), 365) - 1, place.astype(int), np.searchsorted(EDGES, inflow)
        share = (place - below)[:, None]
        values = (1 - share) * costs[day, below, :, kind] + share * costs[day, below + 1, :, kind]
        return np.array(RELEASES)[values.argmin(1)]

    return policy
