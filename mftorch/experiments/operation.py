"""What a run on time series keeps for its result and its report, so that neither needs the user's code."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from mftorch.data.files import replacing
from mftorch.data.time_series import SEASONS
from mftorch.experiments.evaluation.replay import POLICY, Replay, evaluate_replay
from mftorch.experiments.export.lookup import covered_states, decisions
from mftorch.experiments.folder import OPERATION
from mftorch.learners.base import Learner
from mftorch.models.subset import some_rows
from mftorch.tasks.logs import LogsTask

_CELLS = 60  # along each axis of the rule curves
_PANELS = 0.1, 0.5, 0.9  # the quantiles of a third column at which they are drawn
_USUAL_INPUTS = 0.01, 0.99  # one flood must not squeeze all other days into a corner
_SHOWN_ROWS, _DRAWN_STEPS, _CLOSE_STEPS, _DOTS = 5, 20_000, 150, 800


def record_operation(learner: Learner, folder: Path) -> dict[str, Any]:
    """Write the arrays behind the pictures, and return what the run's summary gains."""
    task, guard = learner.task, learner.domain.guard
    if not isinstance(task, LogsTask) or task.loop is not None:
        return {}
    facts: dict[str, Any] = {"site": task.site, "accounts": _accounts(task), "warnings": [], "replay": None}
    arrays, scores = _rule_curves(learner, task), {}
    if guard is not None and guard.follows is not None:
        states = learner.target.states[some_rows(len(learner.target), _DOTS)]
        facts |= {"follows": guard.follows, "evident": float(decisions(learner, states)[1].mean())}
        facts["warnings"] = [guard.verdict] if guard.verdict else []
    if task.equations is not None:
        agreements, replay = task.equations.agreements, evaluate_replay(learner)
        facts["warnings"] = [found.warning for found in agreements if found.contradicted]
        facts |= {"equations": [found._asdict() for found in agreements], "replay": asdict(replace(replay, rows={}))}
        if replay.refusal is None:
            arrays |= _trajectories(replay, task)
            scores = {"eval_return": -replay.mean().estimate}
    with replacing(folder / OPERATION) as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)
    return {"logs": facts} | scores


def _accounts(task: LogsTask) -> dict[str, Any]:
    accounts = {site: task.logs.accounts[site] for site in (task.site, *task.sources)}
    return {
        site: vars(account)
        | {"dropped": {why: [len(rows), np.sort(rows)[:_SHOWN_ROWS].tolist()] for why, rows in account.dropped.items()}}
        for site, account in accounts.items()
    }


def _rule_curves(learner: Learner, task: LogsTask) -> dict[str, np.ndarray]:
    """The action over a column that actions move and a season, with a panel for each of a few values of an input."""
    names, seen, covered = task.layout.names, learner.target.states, covered_states(learner)
    seasons = [names.index(name) for name, *_ in reversed(SEASONS.values()) if name in names]
    plain = sorted(set(range(len(names))) - set(seasons), key=lambda column: (column in task.exogenous, column))
    shown = [*plain[:1], *seasons[:1], *plain[1:]][:3]
    ends = np.quantile(covered, (0, 1), axis=0)
    ends[:, task.exogenous] = np.quantile(covered[:, task.exogenous], _USUAL_INPUTS, axis=0)
    axes = [np.linspace(ends[0, column], ends[1, column], _CELLS) for column in shown[:2]]
    axes += [np.unique(np.quantile(covered[:, column], _PANELS)) for column in shown[2:]]
    states = np.tile(np.median(seen, 0), (*map(len, axes), 1))
    states[..., shown] = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    actions, evident = (part.reshape(states.shape[:-1]) for part in decisions(learner, states.reshape(-1, len(names))))
    levels = np.zeros(0) if task.actions.continuous else task.actions.values.astype(float).ravel()
    arrays = {"columns": np.array(names)[shown], "actions": actions, "evident": evident, "levels": levels}
    arrays |= {"action": np.array(task.action), "logged": seen[some_rows(len(seen), _DOTS)][:, shown]}
    return arrays | {f"axis_{place}": axis for place, axis in enumerate(axes)}


def _trajectories(replay: Replay, task: LogsTask) -> dict[str, np.ndarray]:
    """All of the replay, thinned, and row by row the stretch in which the policy cost most."""
    assert task.equations is not None
    own, times = task.equations.schema.own, task.replayed.times
    scored, width = task.unseen(times), min(_CLOSE_STEPS, -(-len(times) // 4))
    totals = np.r_[0, np.cumsum(task.equations.rewards(replay.rows[POLICY]) * scored)]
    first = int((totals[width:] - totals[:-width]).argmin())
    arrays = {
        "operators": np.array(list(replay.rows)),
        "traced": np.array([*np.array(task.layout.names)[own], task.action]),
    }
    for view, kept in (
        ("all", slice(None, None, 1 + len(times) // _DRAWN_STEPS)),
        ("close", slice(first, first + width)),
    ):
        traces = [np.c_[rows.states[kept][:, own], rows.actions[kept]] for rows in replay.rows.values()]
        arrays[f"{view}_times"] = times[kept, 0].astype("datetime64[s]" if task.logs.dated else float)
        arrays |= {f"{view}_scored": scored[kept], f"{view}_traces": np.array(traces)}
    return arrays
