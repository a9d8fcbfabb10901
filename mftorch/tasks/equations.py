"""A user's equations and reward, called on frames of steps and corrected by what the logs show that they miss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mftorch.data.layout import Layout
from mftorch.data.sites import Columns
from mftorch.data.time_series import Reward
from mftorch.data.transitions import LARGEST
from mftorch.errors import InputError, MftorchError, suggestion
from mftorch.models.inputs import harmonics
from mftorch.models.misfit import Misfit
from mftorch.tasks.rows import Rows

if TYPE_CHECKING:
    import pandas as pd

type Dynamics = Callable[["pd.DataFrame"], Mapping[str, Any]]

# Shares of the logged changes. Evaporation or a leak stays well below the first. Beyond the second, to say that nothing
# changes is far nearer the truth, and limits inside the equations would spoil any correction.
_SUSPECT, _HOPELESS = 0.25, 1.5
_ROUNDING = 1e-12  # of a column's size
_LEAST_STOPS = 20  # an extreme at which the equations stop so often is a limit, such as an empty tank
_WALKERS, _WALK = 128, 200  # each holds one action, which takes it as far as the equations let that action go


class Agreement(NamedTuple):
    """Of the equations with the logs, in one column. Sizes are means of absolute values, over one row."""

    column: str
    change: float  # as logged
    error: float  # of the equations as they were given
    remaining: float  # after the correction
    ratio: float  # of the logged changes to the equations'

    @property
    def contradicted(self) -> bool:
        return self.error - self.remaining > _SUSPECT * self.change or self.error > max(self.change, self.remaining)

    @property
    def warning(self) -> str:
        return f"{self.complaint} Corrected by the logs, it is off by {self.remaining:.3g}."

    @property
    def complaint(self) -> str:
        return f"dynamics contradicts the logs: {self}. Check its units and signs, and state_at."

    def __str__(self) -> str:
        text = f"{self.column} is off by {self.error:.3g} a row"
        if self.change:
            text += f", which is {self.error / self.change:.0%} of its logged change"
        if self.contradicted and self.ratio:
            text += f". The logged changes are {self.ratio:.3g} times those of the equations"
        return text


@dataclass(frozen=True)
class Schema:
    """What a frame of steps holds. `own` are the columns that the equations move, and `inputs` the exogenous ones."""

    site: str
    layout: Layout
    own: np.ndarray
    inputs: np.ndarray
    seasons: np.ndarray
    action: str
    extras: list[str]
    dated: bool
    state_at_end: bool

    def waves(self, states: np.ndarray, *count: int) -> np.ndarray:
        return harmonics(states[:, self.seasons], self.layout.periods[self.seasons], *count)

    def frame(self, rows: Rows, after: np.ndarray) -> "pd.DataFrame":
        """With the next values of the columns `after`. It holds copies, which a function is free to change."""
        import pandas as pd

        names, time = self.layout.names, rows.times[:, int(self.state_at_end)]
        columns = {
            "site": pd.Categorical.from_codes(np.zeros(len(rows), np.int8), dtype=_category(self.site), validate=False),
            "time": (1000 * time).round().astype(np.int64).view("datetime64[ms]") if self.dated else time.copy(),
        }
        keys = [self.action, *self.extras, *names, *(f"next_{names[column]}" for column in after), "action"]
        values = np.vstack([rows.actions, rows.extras.T, rows.states.T, rows.next_states.T[after], rows.actions])
        return pd.DataFrame(columns | dict(zip(keys, values, strict=True)), copy=False)


class Equations:
    """Making them checks them against `logged`, the target's rows to learn from, and tries them far from those."""

    def __init__(self, dynamics: Dynamics, reward: Reward, schema: Schema, logged: Rows, actions: np.ndarray):
        self.dynamics, self.reward, self.schema = dynamics, reward, schema
        own, names = schema.own, schema.layout.names
        self._given, self._all = np.setdiff1d(np.arange(len(names)), own), np.arange(len(names))
        self._keys = {prefix + names[column]: place for place, column in enumerate(own) for prefix in ("", "next_")}
        self._keys |= dict.fromkeys(("action", schema.action), len(own))
        plain = self._called(logged)[:, :-1]
        errors, features = logged.next_states[:, own] - plain, self._features(logged, plain)
        sizes = [0, len(own), features.shape[1]]
        self.misfits = [Misfit(features, column, sizes, len(own)) for column in errors.T]
        self.leftovers = self.unexplained(logged)
        self.agreements = self._agreements(logged, plain)
        # A column that is held steady hardly changes, so an error must also be large beside what actions can do.
        swapped = self._called(replace(logged, actions=np.resize(actions, len(logged))))[:, :-1]
        for found, effect in zip(self.agreements, np.abs(swapped - plain).mean(0), strict=True):
            if found.error > max(_HOPELESS * found.change, _SUSPECT * effect):
                raise InputError(found.complaint)
        reached = np.r_[self._walk(logged, actions), plain]
        self.low, self.high = (-_limit(-reached), _limit(reached))

    def step(self, rows: Rows, disturbances: np.ndarray) -> Rows:
        """`rows`, with the next states that follow from their states, actions and inputs, and with the actions as they
        were carried out. No correction or disturbance takes a column beyond a limit of the equations."""
        called = self._called(rows)
        plain, after = called[:, :-1], rows.next_states.copy()
        moved = plain + self._missed(rows, plain) + disturbances
        after[:, self.schema.own] = np.minimum(
            np.maximum(moved, np.minimum(self.low, plain)), np.maximum(self.high, plain)
        )
        return replace(rows, actions=called[:, -1], next_states=after)

    def rewards(self, rows: Rows) -> np.ndarray:
        return self._numbers(self._call("reward", self.reward, rows, self._all), rows, "reward")

    def unexplained(self, rows: Rows) -> np.ndarray:
        """(N, O) by how much the corrected equations miss logged rows."""
        plain = self._called(rows)[:, :-1]
        return rows.next_states[:, self.schema.own] - plain - self._missed(rows, plain)

    def _missed(self, rows: Rows, plain: np.ndarray) -> np.ndarray:
        features = self._features(rows, plain)
        return np.stack([misfit(features) for misfit in self.misfits], 1)

    def _features(self, rows: Rows, plain: np.ndarray) -> np.ndarray:
        """The equations' own changes come first, since a wrong unit scales those."""
        schema, states = self.schema, rows.states
        before, inputs = states[:, schema.own], (states[:, schema.inputs], rows.next_states[:, schema.inputs])
        return np.hstack([plain - before, before, *inputs, rows.actions[:, None], rows.extras, schema.waves(states, 1)])

    def _agreements(self, logged: Rows, plain: np.ndarray) -> list[Agreement]:
        own = self.schema.own
        changes, claimed = (after - logged.states[:, own] for after in (logged.next_states[:, own], plain))
        sizes = [np.abs(values).mean(0) for values in (changes, changes - claimed, self.leftovers)]
        sizes = [size * (size > _ROUNDING * np.abs(logged.states[:, own]).mean(0)) for size in sizes]
        ratios = (changes * np.sign(claimed)).sum(0) / np.maximum(np.abs(claimed).sum(0), 1e-100)
        names = [self.schema.layout.names[column] for column in own]
        return [Agreement(name, *row) for name, row in zip(names, np.c_[*sizes, ratios].tolist(), strict=True)]

    def _walk(self, logged: Rows, actions: np.ndarray) -> np.ndarray:
        """The values that the equations reach under the logged inputs. A fault in either function shows here."""
        own, starts = self.schema.own, np.linspace(0, len(logged) - 1, _WALKERS).astype(int)
        reached, taken = [logged.states[starts][:, own]], np.resize(actions, _WALKERS)
        for count in range(_WALK):
            rows = replace(logged[(starts + count) % len(logged)], actions=taken)
            rows.states[:, own] = reached[-1]
            rows.next_states[:, own] = self._called(rows)[:, :-1]
            reached.append(rows.next_states[:, own])
        self.rewards(rows)
        return np.concatenate(reached)

    def _called(self, rows: Rows) -> np.ndarray:
        """(N, O + 1) the equations' next values, and then the action as carried out."""
        result, own = self._call("dynamics", self.dynamics, rows, self._given), self.schema.own
        names = [self.schema.layout.names[column] for column in own]
        if not hasattr(result, "keys"):
            raise InputError(f"dynamics must return a dict of the next values of {names}, not {type(result).__name__}.")
        columns = {len(own): rows.actions}
        for name in result.keys():  # noqa: SIM118 (a DataFrame will do as well)
            if (key := name if name in self._keys else Columns.short([str(name)])[0]) not in self._keys:
                if key.removeprefix("next_") in self.schema.layout.names:
                    raise InputError(f"dynamics returns '{name}', whose next values come from the logs. Leave it out.")
                raise InputError(f"dynamics returns the unknown column '{name}'. {suggestion(key, [*names, 'action'])}")
            columns[self._keys[key]] = self._numbers(result[name], rows, f"dynamics, for '{name}',")
        if missing := [name for place, name in enumerate(names) if place not in columns]:
            raise InputError(
                f"dynamics returns no next value of {missing}. If no action changes it, add it to exogenous."
            )
        return np.stack([columns[place] for place in range(len(columns))], 1)

    def _call(self, name: str, function: Callable[["pd.DataFrame"], Any], rows: Rows, after: np.ndarray) -> Any:
        frame = self.schema.frame(rows, after)
        try:
            return function(frame)
        except MftorchError:
            raise
        except Exception as error:
            cause = f"asks for {error}" if isinstance(error, KeyError) else f"raised {error!r}"
            raise InputError(f"{name} {cause}. It gets a DataFrame of many steps, with {list(frame)}.") from error

    def _numbers(self, given: Any, rows: Rows, who: str) -> np.ndarray:
        try:
            values = given.to_numpy(float) if hasattr(given, "to_numpy") else np.asarray(given, float)
        except (TypeError, ValueError) as error:
            raise InputError(f"{who} must return numbers: {error}") from None
        if values.shape != (len(rows),):
            raise InputError(f"{who} must return {len(rows)} numbers, one a step, not shape {values.shape}.")
        if not (valid := np.abs(values) < LARGEST).all():
            row = valid.argmin()
            state = ", ".join(map("{}={:g}".format, self.schema.layout.names, rows.states[row], strict=True))
            raise InputError(
                f"{who} gave {values[row]:g} for the action {rows.actions[row]:g} at {state}. Training reaches "
                "states that the logs do not, so keep each column within its physical limits."
            )
        return values


@cache
def _category(site: str) -> Any:
    """A column of text would take longer to make than most equations take to run."""
    import pandas as pd

    return pd.CategoricalDtype([site])


def _limit(values: np.ndarray) -> np.ndarray:
    """(O,) the upper limit of each column, or infinity."""
    stops = (values >= values.max(0) - 1e-9 * np.ptp(values, axis=0)).sum(0)
    return np.where(stops >= _LEAST_STOPS, values.max(0), np.inf)
