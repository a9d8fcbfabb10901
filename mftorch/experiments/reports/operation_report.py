"""The parts of a report on runs from time series."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mftorch.estimators.intervals import Interval
from mftorch.experiments.evaluation.comparison import shown
from mftorch.experiments.evaluation.replay import POLICY, Replay
from mftorch.experiments.folder import EVALUATIONS, read_json
from mftorch.experiments.reports.operation_pictures import costs_figure, replay_figure, rules_figure
from mftorch.experiments.results import RunRecord
from mftorch.experiments.spreadsheets import write_csv
from mftorch.experiments.text import counted, relation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Section = dict[str, Any]


def estimate_text(run: RunRecord) -> str:
    """What is known of a policy without equations: the last that `mftorch evaluate` found."""
    path = run.folder / EVALUATIONS
    found = [one for one in read_json(path)["evaluations"] if "gain" in one] if path.exists() else []
    if not found:
        return "The policy has not been scored. mftorch evaluate estimates its value from held-out logs."
    if found[-1]["refusal"]:
        return f"The held-out logs cannot support an estimate of the policy's value: {found[-1]['refusal']}"
    gain = Interval(**found[-1]["gain"])
    return (
        f"By fitted Q evaluation on held-out logs, the policy is {relation(gain)} the logged behaviour: its "
        f"discounted return differs by {shown(gain, '+')}."
    )


def operation_headline(run: RunRecord) -> list[str]:
    facts = run.summary["logs"]
    if facts["replay"] is None:
        return [estimate_text(run)]
    if (replay := Replay(**facts["replay"])).refusal:
        return [f"The logs cannot support an estimate of the policy's cost: {replay.refusal}"]
    return [f"In a replay of {counted(len(replay.periods), f'held-out {replay.unit}')}, {replay.verdict()}."]


def operation_sections(
    run: RunRecord, arrays: Mapping[str, np.ndarray], out: Path, saved: Callable[["Figure", Path], str]
) -> Iterator[Section]:
    facts = run.summary["logs"]
    if facts["replay"] is not None and not (replay := Replay(**facts["replay"])).refusal:
        costs = zip(replay.periods, *replay.costs.values(), strict=True)
        write_csv(out / "costs.csv", [[replay.unit, *replay.costs], *costs])
        yield {
            "title": f"Costs by {replay.unit}",
            "note": f"A cost is minus the sum of the rewards. Brackets hold 95% intervals over the {replay.unit}s.",
            "table": [["Run by", f"Cost a {replay.unit}", "Worst", "The policy saves"], *_cost_rows(replay)],
            "image": saved(costs_figure(replay), out / "costs"),
        }
    if "traced" in arrays:
        note = "The held-out inputs, run through the equations. On the right is the policy's costliest stretch."
        note += " Grey stretches are not scored, since other sites lend their inputs." * (
            not arrays["all_scored"].all()
        )
        yield {
            "title": "The replay over the record",
            "note": note,
            "image": saved(replay_figure(arrays), out / "replay"),
        }
    if "actions" in arrays:
        note = "The dots are the target's logged states. Any further column of the state is at its median."
        note = "The edges between the colours are the rule curves. " * (arrays["actions"].ndim > 1) + note
        yield {"title": "The policy", "note": note, "image": saved(rules_figure(arrays), out / "rule_curves")}
        yield {"title": "Where evidence is lacking", "note": _evidence_text(facts, arrays["evident"])}
    if "equations" in facts:
        titles = ["Column", "Logged change", "Error as given", "Error after correction"]
        sizes = [
            [one["column"], *(f"{one[key]:,.4g}" for key in ("change", "error", "remaining"))]
            for one in facts["equations"]
        ]
        note = "Mean absolute values over one row of the logs that the policy learned from."
        yield {"title": "The equations against the logs", "note": note, "table": [titles, *sizes]}
    note = "Every row is either used or dropped for one reason."
    yield {
        "title": "The rows",
        "note": note,
        "table": [["Site", "Rows", "Became of them", "Row numbers"], *_accounts(facts)],
    }


def _cost_rows(replay: Replay) -> Iterator[list[str]]:
    for name, costs in replay.costs.items():
        saving = "" if name == POLICY else shown(replay.saving(name), "+")
        yield [name, shown(replay.mean(name)), shown(Interval(max(costs), -np.inf, np.inf)), saving]


def _evidence_text(facts: dict[str, Any], evident: np.ndarray) -> str:
    marked = f"{1 - evident.mean():.0%} of the picture above is {'hatched' if evident.ndim > 1 else 'grey'}."
    if "follows" in facts:
        return (
            f"{marked} There the logs do not show what the policy's action does, and it follows {facts['follows']}. "
            f"That also holds for {1 - facts['evident']:.0%} of the states that the target has logged."
        )
    replay = facts["replay"]
    met = "" if replay["refusal"] else f" In the replay, {replay['unknown']:.1%} of its steps were in such states."
    return f"{marked} Training hardly met those states, so the policy is a guess there.{met}"


def _accounts(facts: dict[str, Any]) -> Iterator[list[str]]:
    for site, account in facts["accounts"].items():
        yield [site, f"{account['used']:,}", f"used, in {account['transitions']:,} transitions", ""]
        for reason, (count, rows) in account["dropped"].items():
            yield ["", f"{count:,}", f"dropped {reason}", ", ".join(map(str, rows)) + ", ..." * (count > len(rows))]
