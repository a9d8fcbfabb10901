"""One self-contained HTML page for a run, a sweep or a comparison."""

import base64
import zipfile
from collections.abc import Iterator
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mftorch.data.files import replacing
from mftorch.errors import InputError
from mftorch.estimators.bootstrap import bootstrap_mean
from mftorch.experiments.evaluation.comparison import Comparison, Row
from mftorch.experiments.evaluation.replay_comparison import comparison_of
from mftorch.experiments.folder import CONFIG, DETAILS, OPERATION, write_text
from mftorch.experiments.reports.operation_report import estimate_text, operation_headline, operation_sections
from mftorch.experiments.reports.pictures import new_figure, policy_figure, sources_figure
from mftorch.experiments.reports.plant_report import plant_headline
from mftorch.experiments.results import RETURN, Results, RunRecord, held_curves, logged_steps, read_results
from mftorch.experiments.spreadsheets import write_csv
from mftorch.learners.promotion import PAID, PROMISED
from mftorch.transfer.estimates import of_round
from mftorch.transfer.looping import INTERVENTIONS, LEAD, VIOLATIONS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SOURCE_COLUMNS = {
    "share": ("Share of weight", "{:.0%}"),
    "reward_ess": ("Effective size, rewards", "{:,.0f}"),
    "transition_ess": ("Effective size, transitions", "{:,.0f}"),
    "reward_shift": ("Rewards differ by", "{:.2f}"),
    "transition_shift": ("Dynamics differ by", "{:.2f}"),
    "reward_r2": ("Held-out R², rewards", "{:.3f}"),
    "transition_r2": ("Held-out R², dynamics", "{:.3f}"),
}
_CONTROL = {
    "control_variate/variance_ratio": "variance of corrected returns / plain returns",
    "control_variate/correlation": "correlation of return and control",
    "control_variate/trust": "trust in the simulator",
}
_PROMISES = {PROMISED: "promised by the model", PAID: "paid by the real system"}
_PLANT = {
    "lead": (
        "Lead over the controller",
        {LEAD: "expected", f"{LEAD}_low": "low end", f"{LEAD}_high": "high end"},
        "return, minus the controller's",
        "In the model, on the same disturbances. The ends cover 90% of the model's draws, and assume that it is right.",
    ),
    "limits": (
        "Limits",
        {VIOLATIONS: "steps outside the limits", INTERVENTIONS: "actions that gave way"},
        "real steps so far",
        "While learning, an action that risked leaving the limits gave way to the controller's or to a safer one.",
    ),
}
type Series = dict[str, tuple[list[RunRecord], str]]  # a line's label to its runs and their metric


def report(folder: str | PathLike[str]) -> Path:
    """Write report.html into the folder, and its figures and numbers into report/ beside it."""
    from jinja2 import Environment, PackageLoader

    results = read_results(Path(folder))
    comparison, out = comparison_of(results), results.folder / "report"
    write_csv(out / "table.csv", comparison.numbers())
    keys = ("eval_return", "high_steps", "high_episodes", "low_steps", "eval_steps", "seconds")
    runs = ([run.group, run.seed, *map(run.summary.get, keys), run.failure] for run in results.runs)
    write_csv(out / "runs.csv", [["method", "seed", *keys, "failure"], *runs])
    first = next((run for run in results.runs if (run.folder / CONFIG).exists()), None)
    finished = [run for run in results.runs if run.summary]
    logs = next((run for run in finished if "logs" in run.summary), None)
    headline, scored = comparison.headline(), any(run.summary["eval_return"] is not None for run in finished)
    offline = bool(finished) and not any(run.summary["high_steps"] for run in finished) and (logs or not scored)
    if offline and results.kind == "run":
        headline = (operation_headline(logs) if logs else [estimate_text(finished[0])]) + headline
    if results.kind == "run" and finished:
        headline = [*plant_headline(finished[0]), *headline]
    page = Environment(loader=PackageLoader("mftorch.experiments.reports", ""), autoescape=True).get_template(
        "report.html"
    )
    text = page.render(
        kind=results.kind,
        name=results.folder.resolve().name,
        warnings=dict.fromkeys(text for run in finished for text in run.summary.get("logs", {}).get("warnings", ())),
        headline=headline,
        comparison=None if offline and (results.kind == "run" or not scored) else comparison,
        offline=offline,
        sections=[*(_operation(logs, results, out) if logs else ()), *_sections(results, comparison, out)],
        config=first and (first.folder / CONFIG).read_text(encoding="utf-8"),
        config_of=first and first.folder.resolve().name,
    )
    write_text(out.with_suffix(".html"), text)
    return out.with_suffix(".html")


def _operation(run: RunRecord, results: Results, out: Path) -> Iterator[dict[str, Any]]:
    whose = "" if results.kind == "run" else f"{run.group}, seed {run.seed}. "
    for section in operation_sections(run, _details(run.folder / OPERATION), out, _saved):
        yield section | {"note": whose + section["note"]}


def _sections(results: Results, comparison: Comparison, out: Path) -> Iterator[dict[str, Any]]:
    shown = {row.name: row.finished or (row.failed if results.kind == "run" else []) for row in comparison.rows}
    scored = any(RETURN in run.metrics for run in results.runs)
    tag, label = (
        (RETURN, "return of the greedy policy") if scored else ("rollout/ep_rew_mean", "reward while collecting")
    )
    if figure := _curves({name: (runs, tag) for name, runs in shown.items()}, label, out / "learning_curves.csv"):
        note = "Each run keeps its latest value until its next. A band is a 95% interval of the mean over seeds."
        yield {"title": "Learning curves", "note": note, "image": _saved(figure, out / "learning_curves")}
    for number, row in enumerate(comparison.rows[:1] if comparison.paired else comparison.rows, 1):
        if runs := shown[row.name]:
            yield from _learner_sections(row, runs, out, "" if number == 1 else f"_{number}")


def _learner_sections(row: Row, runs: list[RunRecord], out: Path, suffix: str) -> Iterator[dict[str, Any]]:
    arrays, whose = _details(runs[0].folder / DETAILS), f"{row.name}, seed {runs[0].seed}"
    prefix = "weights/share/"
    if names := sorted(tag.removeprefix(prefix) for tag in runs[0].metrics if tag.startswith(prefix)):
        driven = "equations" in runs[0].summary.get("logs", ())
        keys = ["share"] if driven else list(_SOURCE_COLUMNS)
        numbers = [[name, *(_final(runs, f"weights/{key}/{name}") for key in keys)] for name in names]
        write_csv(out / f"sources{suffix}.csv", [["source", *keys], *numbers])
        titles, forms = zip(*map(_SOURCE_COLUMNS.__getitem__, keys), strict=True)
        table = [
            [name, *("" if v is None else f.format(v) for f, v in zip(forms, values, strict=True))]
            for name, *values in numbers
        ]
        note = (
            "After the last round, averaged over seeds. A source's samples are corrected toward the target and then "
            "weighed. 'Differ by' is the size of that correction, in standard deviations of the outcome: below about "
            "0.1 the source agrees with the target, or the target's samples cannot tell yet."
        )
        note = "How much of the inputs that drove the equations came from each site." if driven else note
        yield {"title": f"Sources: {row.name}", "note": note, "table": [["Source", *titles], *table]}
    yield from _calibration_sections(row, runs, out, suffix)
    for name, (title, lines, axis, note) in _PLANT.items():
        if figure := _curves({label: (runs, tag) for tag, label in lines.items()}, axis, out / f"{name}{suffix}.csv"):
            yield {"title": f"{title}: {row.name}", "note": note, "image": _saved(figure, out / f"{name}{suffix}")}
    if figure := sources_figure(arrays):
        note = f"{whose}. Pale samples were taken as they are, dark ones were corrected. Red ones count for less."
        yield {
            "title": "Where the sources were trusted",
            "note": note,
            "image": _saved(figure, out / f"sources{suffix}"),
        }
    if figure := _curves({label: (runs, tag) for tag, label in _CONTROL.items()}, "", out / f"variance{suffix}.csv"):
        note = "A variance ratio below 1 means that the control variates removed noise. Trust falls as bias shows."
        yield {
            "title": f"Variance reduction: {row.name}",
            "note": note,
            "image": _saved(figure, out / f"variance{suffix}"),
        }
    if figure := policy_figure(arrays):
        yield {"title": "The policy", "note": f"{whose}.", "image": _saved(figure, out / f"policy{suffix}")}


def _calibration_sections(row: Row, runs: list[RunRecord], out: Path, suffix: str) -> Iterator[dict[str, Any]]:
    last = {tag: value for tag in runs[0].metrics if (value := _final(runs[:1], tag)) is not None}
    if found := of_round(last):
        numbers = [[name, float(one), *one.interval, "yes" if one.identified else "no"] for name, one in found.items()]
        titles = ("Parameter", "Estimate", "From", "To", "Identified")
        write_csv(out / f"parameters{suffix}.csv", [[title.lower() for title in titles], *numbers])
        table = [[name, *(f"{value:.4g}" for value in values), known] for name, *values, known in numbers]
        note = f"{row.name}, seed {runs[0].seed}. The 95% intervals assume that all else in the simulator is right."
        yield {"title": "The simulator's parameters", "note": note, "table": [list(titles), *table]}
    if figure := _curves(
        {label: (runs, tag) for tag, label in _PROMISES.items()}, "return", out / f"promises{suffix}.csv"
    ):
        note = (
            "Before each round's episodes, their policy was scored in the corrected simulator or model, with the same "
            "exploration. A promise that stays above the payment shows a model that the policy exploits."
        )
        yield {
            "title": f"Promised and paid: {row.name}",
            "note": note,
            "image": _saved(figure, out / f"promises{suffix}"),
        }


def _curves(series: Series, axis: str, path: Path) -> "Figure | None":
    series = {label: (runs, tag) for label, (runs, tag) in series.items() if any(tag in run.metrics for run in runs)}
    if not series:
        return None
    figure, handles = new_figure(10, 4.2), []
    panel, span = figure.subplots(), np.zeros(0)
    end = max(logged_steps(*line).max(initial=0) for line in series.values())
    table: list[list[object]] = [["line", "high_steps", "mean", "low", "high"]]
    for label, (runs, tag) in series.items():
        steps = np.union1d(logged_steps(runs, tag, 100), [end])
        values = held_curves(runs, tag, steps)
        known = np.isfinite(values).all(0)
        bands = np.array([bootstrap_mean(column) for column in values[:, known].T]).reshape(-1, 3)
        mean, low, high = np.where(np.isfinite(bands), bands, np.nan).T
        marker = "o" if known.sum() <= 25 else None
        handles += panel.plot(steps[known], mean, drawstyle="steps-post", marker=marker, markersize=4)
        panel.vlines(steps[known][-1:], low[-1:], high[-1:], color=handles[-1].get_color(), linewidth=1)
        span = np.r_[span, values[:, known].ravel()]
        panel.fill_between(steps[known], low, high, step="post", color=handles[-1].get_color(), alpha=0.15, linewidth=0)
        for step, band in zip(steps[known].tolist(), bands.tolist(), strict=True):
            table.append([label, int(step), *(value if np.isfinite(value) else None for value in band)])
    panel.set(xlabel="high-fidelity steps", ylabel=axis)
    if len(span) and (margin := 0.05 * np.ptp(span)):  # a wide band from few seeds must not flatten the curves
        panel.set_ylim(max(panel.get_ylim()[0], span.min() - margin), min(panel.get_ylim()[1], span.max() + margin))
    panel.grid(alpha=0.3)
    for text in figure.legend(handles, list(series), loc="outside upper center", ncols=3, frameon=False).get_texts():
        text.set_parse_math(False)
    write_csv(path, table)
    return figure


def _final(runs: list[RunRecord], tag: str) -> float | None:
    values = [value for run in runs for value in run.curve(tag)[1][-1:]]
    return float(np.mean(values)) if values else None


def _details(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path}: {error}") from None


def _saved(figure: "Figure", stem: Path) -> str:
    """Save the figure as PDF and PNG, and return the PNG as text for the page."""
    for kind in ("pdf", "png"):
        figure.savefig(content := BytesIO(), format=kind, dpi=130)
        with replacing(stem.with_suffix(f".{kind}")) as file:
            file.write(content.getvalue())
    return base64.b64encode(content.getvalue()).decode()
