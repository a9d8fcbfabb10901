"""What a run says of its controller, its limits and the plant itself."""

from collections.abc import Iterator
from typing import Any

from mftorch.estimators.intervals import Interval
from mftorch.experiments.folder import EVALUATIONS, read_json
from mftorch.experiments.results import RunRecord
from mftorch.experiments.text import counted, relation
from mftorch.learners.base import Learner
from mftorch.transfer.looping import LEAD, SHARE


def plant_facts(learner: Learner) -> dict[str, Any]:
    """What the run's summary gains."""
    loop, last = learner.task.loop, learner.history[-1]
    facts: dict[str, Any] = {"history_advice": learner.history_advice} if learner.history_advice else {}
    if loop is not None and SHARE in last:
        lead = [last[f"{LEAD}{end}"] for end in ("", "_low", "_high")] if last[SHARE] else None
        facts["controller"] = {"share": last[SHARE], "modelled_lead": lead}
    if loop is not None and loop.safe is not None:
        violations = int(loop.crossed(learner.experience.samples.next_states).sum())
        facts["safety"] = {"violations": violations, "interventions": learner.ledger.interventions}
    return facts


def plant_lines(summary: dict[str, Any]) -> dict[str, str]:
    lines = {}
    if facts := summary.get("controller"):
        lines["Controller"] = "the evidence supports no departure from it, so the policy is the controller"
        if lead := facts["modelled_lead"]:
            lines["Controller"] = (
                f"the model expects the policy to lead it by {lead[0]:.4g} ({lead[1]:.4g} to {lead[2]:.4g}); "
                "mftorch evaluate measures that on the real system"
            )
    if facts := summary.get("safety"):
        lines["Limits"] = (
            f"crossed in {counted(facts['violations'], 'real step')} while learning; "
            f"{counted(facts['interventions'], 'action')} gave way to a safer one"
        )
    if changes := summary.get("changes"):
        lines["Change"] = (
            f"the real system changed at or shortly before step {changes[-1]:,}; the policy fits the steps since"
        )
    if length := summary.get("history_advice"):
        lines["History"] = f"the past helps to predict the next step; try history={length}"
    return lines


def plant_headline(run: RunRecord) -> Iterator[str]:
    """A lead that was measured replaces the one that the model expects."""
    lines, path = plant_lines(run.summary), run.folder / EVALUATIONS
    for found in read_json(path)["evaluations"][-1:] if path.exists() else []:
        if found.get("lead") and found["learned_from"] == run.summary["high_steps"]:
            lines.pop("Controller", None)
            yield against_controller(Interval(**found["lead"]), len(found["controller_scores"]))
    yield from (f"{name}: {text}." for name, text in lines.items())


def against_controller(lead: Interval, pairs: int) -> str:
    return f"The policy is {relation(lead)} the controller: over {pairs} pairs of real episodes it leads by {lead}."
