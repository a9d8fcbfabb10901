"""Folsom Lake as a decision problem: its costs, its logs as a task, and a replay of its recorded inflows.

The records are the California Data Exchange Center's, by way of jdherman/eci273 (MIT), and the demand is from
jdherman/ptreeopt (MIT). Flows are in cubic feet a second, and storage in acre-feet at the end of each day.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from mftorch import LogsTask

CAPACITY = {"FOL": 975_000, "ORO": 3_524_000, "SHA": 4_579_000}
ACRE_FEET = 1.98347  # in one day of one cubic foot a second
RELEASES = [500, 1000, 1500, 2000, 2500, 3000, 3500, 5000, 8000, 15000, 30000]
RESERVE = 300_000
GAMMA = 0.9 ** (1 / 7)  # for a day, so a horizon of about ten weeks
WATER_YEARS = range(2001, 2021)  # each runs from the October before to September


class Folsom:
    def __init__(self, folder: Path, gamma: float = GAMMA):
        self.folder, self.gamma = folder, gamma
        self._demand = np.loadtxt(folder / "folsom_demand.txt") * 1000 / ACRE_FEET
        record = pd.read_csv(folder / "FOL.csv", parse_dates=["datetime"])
        self.inflow, self.outflow, self.storage, self.evaporation = (
            record[f"FOL_{name}"].to_numpy(float) for name in ("INFLOW_CFS", "OUTFLOW_CFS", "STORAGE_AF", "EVAP_CFS")
        )
        self.day = record["datetime"].dt.day_of_year.to_numpy(float)
        self.year = (record["datetime"].dt.year + (record["datetime"].dt.month >= 10)).to_numpy()

    def demand(self, day):
        return np.interp(day - 274, np.arange(365), self._demand[:365], period=365)

    @staticmethod
    def flood_limit(day):
        """Room is kept free for winter floods."""
        return np.interp(day, [60, 150, 274, 322], [575_000, 975_000, 975_000, 575_000], period=365)

    def cost(self, storage, day, release):
        """A day costs 1 with nothing released, 100,000 acre-feet below the reserve, or as much above the limit."""
        shortage = np.maximum(1 - release / self.demand(day), 0) ** 2 + (np.maximum(RESERVE - storage, 0) / 1e5) ** 2
        return shortage + (np.maximum(storage - self.flood_limit(day), 0) / 1e5) ** 2

    @staticmethod
    def balance(steps):
        """The lake cannot give more than it holds, and spills what exceeds its capacity. Evaporation is left out."""
        water = np.maximum(steps["storage_af"].to_numpy() + steps["next_inflow_cfs"].to_numpy() * ACRE_FEET, 0)
        release = np.clip(steps["action"].to_numpy(), (water - CAPACITY["FOL"]) / ACRE_FEET, water / ACRE_FEET)
        return {"storage_af": water - release * ACRE_FEET, "action": release}

    def reward(self, steps):
        return -self.cost(*(steps[name].to_numpy() for name in ("storage_af", "day_of_year", "action")))

    def task(self, first_year: int, lent: list[int], **options) -> LogsTask:
        """Two water years of Folsom, and the water years `lent` of the other two sites, in Folsom's units."""
        columns = [f"{{site}}_{name}" for name in ("STORAGE_AF", "INFLOW_CFS", "OUTFLOW_CFS")]
        return LogsTask(
            {site: self.folder / f"{site}.csv" for site in CAPACITY},
            target="FOL",
            sources=None if lent else [],
            lend=[[f"{year - 1}-10", f"{year}-09"] for year in lent] or None,
            train=[f"{first_year - 1}-10", f"{first_year + 1}-09"],
            time="datetime",
            state=columns[:2],
            action=columns[2],
            reward=self.reward,
            exogenous=columns[1],
            state_at="end",
            season="year",
            missing=["", 99999],
            action_levels=RELEASES,
            capacity=CAPACITY,
            scaled=columns,
            gamma=self.gamma ** options.get("hold", 1),
            **options,
        )

    def release_demand_and_floods(self, observations):
        storage, _, day = observations.T
        return np.clip((storage - self.flood_limit(day)) / ACRE_FEET, self.demand(day), RELEASES[-1])

    def hedge(self, observations):
        """The flood rule, with the least release while the lake is below its reserve."""
        return np.where(observations[:, 0] < RESERVE, RELEASES[0], self.release_demand_and_floods(observations))

    def replay(self, policy, starts: np.ndarray, days: int) -> np.ndarray:
        """(len(starts), days) costs from the recorded storage of each start's row. With no policy, as recorded.

        The lake cannot give more than it holds, and spills what exceeds its capacity. Past the record's end the
        inflows begin again.
        """
        storage, costs = self.storage[starts], []
        for count in range(days):
            today, tomorrow = (starts + count) % len(self.day), (starts + count + 1) % len(self.day)
            water = np.maximum(storage + (self.inflow[tomorrow] - self.evaporation[tomorrow]) * ACRE_FEET, 0)
            if policy is None:
                release, after = self.outflow[tomorrow], self.storage[tomorrow]
            else:
                wanted = policy(np.c_[storage, self.inflow[today], self.day[today]])
                release = np.clip(wanted, (water - CAPACITY["FOL"]) / ACRE_FEET, water / ACRE_FEET)
                after = water - release * ACRE_FEET
            costs.append(self.cost(storage, self.day[today], release))
            storage = after
        return np.stack(costs, 1)

    def yearly_costs(self, policy, first_year: int) -> pd.Series:
        """The cost of each of the 18 other years. Those before and after the two are each replayed in one run."""
        spans = [np.flatnonzero(self.year < first_year), np.flatnonzero(self.year > first_year + 1)]
        spans = [rows for rows in spans if len(rows)]
        costs = self.replay(policy, np.array([rows[0] for rows in spans]), max(map(len, spans)))
        days = [pd.Series(row[: len(rows) - 1], self.year[rows[:-1]]) for row, rows in zip(costs, spans, strict=True)]
        return pd.concat(days).groupby(level=0).sum()
