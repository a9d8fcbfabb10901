"""The estimates of a simulator's parameters. They are kept among each round's metrics."""

from typing import Self

import numpy as np

from mftorch.transfer.low_fidelity import LowFidelity

_PREFIX = "parameters/"
_PARTS = ("estimate", "low", "high", "identified")
_WIDEST = 0.5  # of its range, which the interval of an identified parameter may cover

type History = list[dict[str, float]]


class Estimate(float):
    """A parameter's value, with its 95% `interval`. Unless it is `identified`, the real steps say little about it."""

    interval: tuple[float, float]
    identified: bool

    def __new__(cls, value: float, low: float = -np.inf, high: float = np.inf, identified: float = False) -> Self:
        estimate = super().__new__(cls, value)
        estimate.interval, estimate.identified = (low, high), bool(identified)
        return estimate

    def __repr__(self) -> str:
        return (
            f"{self:.4g} ({self.interval[0]:.4g} to {self.interval[1]:.4g}{', not identified' * (not self.identified)})"
        )


def of_round(metrics: dict[str, float]) -> dict[str, Estimate]:
    names = [tag.removeprefix(_PREFIX).removesuffix("/estimate") for tag in metrics if tag.endswith("/estimate")]
    return {
        name: Estimate(*(metrics[f"{_PREFIX}{name}/{part}"] for part in _PARTS))
        for name in names
        if f"{_PREFIX}{name}/identified" in metrics
    }


def latest(history: History, low: LowFidelity) -> np.ndarray | None:
    """The values that the last round found for this simulator."""
    found, names = of_round(history[-1]) if history else {}, _names(low)
    return np.array([found[name] for name in names]) if found.keys() >= set(names) else None


def log(low: LowFidelity, values: np.ndarray, intervals: np.ndarray, shares: np.ndarray) -> None:
    """`shares` says how much of its range each interval covers."""
    rows = zip(_names(low), zip(values, *intervals, shares <= _WIDEST, strict=True), strict=True)
    metrics = {f"{_PREFIX}{name}/{part}": float(x) for name, row in rows for part, x in zip(_PARTS, row, strict=True)}
    low.learner.metrics |= metrics
    found = "; ".join(f"{name} {estimate!r}" for name, estimate in of_round(metrics).items())
    low.learner.progress.say(f"Calibrated, with 95% intervals: {found}.")


def _names(low: LowFidelity) -> list[str]:
    """Where several cheap environments have parameters, each name begins with that of its environment."""
    assert low.simulator.parameters is not None
    several = sum(system.parameters is not None for system in low.domain.task.cheap_systems()) > 1
    return [f"{low.name}." * several + name for name in low.simulator.parameters.names]
