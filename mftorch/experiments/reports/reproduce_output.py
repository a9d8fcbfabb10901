"""A reproduced figure, and its table of our values against the published ones."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mftorch.data.files import replacing
from mftorch.experiments.folder import write_text
from mftorch.experiments.reports.pictures import new_figure
from mftorch.papers.figures import Curve, PaperFigure


def write_results(figure: PaperFigure, rounds: pd.DataFrame, folder: Path, notes: Sequence[str] = ()) -> str:
    """Write rounds.csv, comparison.csv, comparison.md and figure.png, and return the text of comparison.md."""
    table = comparison(figure, rounds)
    runs = rounds.groupby(["curve", "seed"]).cpu_seconds.max()
    facts = f"{rounds.seed.nunique()} of the paper's {figure.seeds} seeds, {rounds.episodes.max():,} episodes each"
    parts = [f"# {figure.title}", f"{facts}; {runs.sum():,.0f} CPU seconds in all.", figure.note, *notes]
    text = "\n\n".join(filter(None, [*parts, _markdown(figure, table)])) + "\n"
    ordered = rounds[["curve", "seed", *rounds.columns.drop(["curve", "seed"])]]
    for name, content in (
        ("rounds.csv", ordered.to_csv(index=False)),
        ("comparison.csv", table.to_csv(index=False)),
        ("comparison.md", text),
    ):
        write_text(folder / name, content)
    with replacing(folder / "figure.png") as file:
        drawing(figure, rounds).savefig(file, format="png", dpi=130)
    return text


def comparison(figure: PaperFigure, rounds: pd.DataFrame) -> pd.DataFrame:
    """One row for each published point that was reached, and one for the last round."""
    rows = []
    for name, own in rounds.groupby("curve", sort=False):
        published, last = figure.curves[name].published, own.episodes.max()
        for episodes in sorted({n for n in published if n in own.episodes.to_numpy()} | {last}):
            near = own[(own.episodes - episodes).abs() <= figure.window].groupby("seed")
            scores, (theirs, their_error) = near.score.mean(), published.get(episodes, (math.nan, None))
            difference = scores.mean() - theirs
            combined = math.nan if their_error is None else math.hypot(scores.sem(), their_error)
            rows.append(
                {
                    "curve": name,
                    "episodes": episodes,
                    "ours": scores.mean(),
                    "our_error": scores.sem(),
                    "published": theirs,
                    "published_error": math.nan if their_error is None else their_error,
                    "difference": difference,
                    "combined_errors": difference / combined,
                    "variance_factor": near.variance_factor.mean().median(),
                }
            )
    return pd.DataFrame(rows)


def drawing(figure: PaperFigure, rounds: pd.DataFrame) -> Figure:
    ran = set(rounds.curve)
    panels = {title: [c for c in curves if c.name in ran] for title, curves in figure.panels.items()}
    shown = [(title, curves, "score") for title, curves in panels.items() if curves]
    if rounds.variance_factor.notna().any():
        shown.append(("Variance factor", shown[-1][1], "variance_factor"))
    drawn = new_figure(2 + 4.5 * len(shown), 4.6)
    colours = {name: f"C{number}" for number, name in enumerate(figure.curves)}
    for axes, (title, curves, column) in zip(drawn.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        for place, curve in enumerate(curves):
            # Where there are error bars, the curves stand a little apart so that the bars do not cover each other.
            shift = (place - (len(curves) - 1) / 2) * 0.025 * rounds.episodes.min()
            _draw_curve(axes, curve, rounds[rounds.curve == curve.name], column, colours[curve.name], shift)
        label = figure.score if column == "score" else r"$1 - \rho^2$ of the pairs updated"
        axes.set(title=title, xlabel="high-fidelity episodes", ylabel=label)
        if rounds.episodes.nunique() <= 10:
            axes.set_xticks(rounds.episodes.unique())
        axes.grid(alpha=0.3)
        if column == "score":
            mark = Line2D([], [], color="black", marker="D", markerfacecolor="white", linestyle="", label="published")
            axes.legend(handles=[*axes.get_legend_handles_labels()[0], mark], fontsize=8)
    drawn.suptitle(f"{figure.title}\nmean and standard error of {rounds.seed.nunique()} seeds", fontsize=11)
    return drawn


def _draw_curve(axes: Any, curve: Curve, rounds: pd.DataFrame, column: str, colour: str, shift: float) -> None:
    grouped = rounds.groupby("episodes")[column]
    mean, error = grouped.mean(), grouped.sem().fillna(0)
    if len(mean) > 25:
        axes.plot(mean, color=colour, label=curve.label)
        axes.fill_between(mean.index, mean - error, mean + error, color=colour, alpha=0.2, linewidth=0)
    else:
        axes.errorbar(
            mean.index + shift, mean, error, color=colour, label=curve.label, marker="o", markersize=4, capsize=3
        )
    for episodes, point in curve.published.items() if column == "score" else ():
        if episodes <= mean.index.max():
            style = {"color": colour, "marker": "D", "markerfacecolor": "white", "elinewidth": 0.6, "zorder": 3}
            axes.errorbar(episodes + shift, point.mean, point.error, **style)


def _markdown(figure: PaperFigure, table: pd.DataFrame) -> str:
    digits = max(0, min(3, 3 - int(math.log10(max(table.ours.abs().max(), 1e-3)))))

    def number(value: float, error: float = math.nan, form: str = f".{digits}f") -> str:
        return "" if math.isnan(value) else f"{value:{form}}" + ("" if math.isnan(error) else f" +/- {error:{form}}")

    rows = [
        {
            "Method": figure.curves[row.curve].label,
            "Episodes": f"{row.episodes:,}",
            "Ours": number(row.ours, row.our_error),
            "Published": number(row.published, row.published_error),
            "Difference": number(row.difference, form=f"+.{digits}f"),
            "In standard errors": number(row.combined_errors, form="+.1f"),
            "Variance factor": number(row.variance_factor, form=".2f"),
        }
        for row in table.itertuples()
    ]
    widths = {name: max(len(name), *(len(r[name]) for r in rows)) for name in rows[0] if any(r[name] for r in rows)}
    lines = [{name: name for name in widths}, {name: "-" * width for name, width in widths.items()}, *rows]
    return "\n".join("| " + " | ".join(line[name].ljust(w) for name, w in widths.items()) + " |" for line in lines)
