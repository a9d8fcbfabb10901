"""Pictures of a policy from time series: its rule curves, its replay and its costs."""

from calendar import month_abbr
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from mftorch.data.time_series import SEASONS
from mftorch.experiments.evaluation.replay import CONTROLLER, POLICY, RECORDED, Replay
from mftorch.experiments.reports.pictures import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Arrays = Mapping[str, np.ndarray]

_COLOURS = {POLICY: "#2a6fb0", RECORDED: "#30343a", CONTROLLER: "#e08a1e"}
_MOST_LABELS = 12
_NUMBER = "{x:,.10g}"


def rules_figure(arrays: Arrays) -> "Figure":
    """The action as bands of colour, whose edges are the rule curves. Hatching marks where evidence is lacking."""
    from matplotlib import colormaps

    names, actions, levels, up = arrays["columns"].tolist(), arrays["actions"], arrays["levels"], arrays["axis_0"]
    figure = new_figure(10, 4.4)
    if len(names) == 1:
        panel = figure.subplots()
        panel.plot(up, actions, drawstyle="steps-mid", color=_COLOURS[POLICY])
        _shade(panel, up, ~arrays["evident"])
        _label(panel, names[0], str(arrays["action"]))
        return figure
    across, thirds = arrays["axis_1"], arrays.get("axis_2", np.zeros(1))
    actions, lacking = (values.reshape(len(up), len(across), -1) for values in (actions, ~arrays["evident"]))
    bands = np.where(np.isnan(actions), np.nan, np.searchsorted(levels, actions)) if len(levels) else actions
    low, high = (-0.5, len(levels) - 0.5) if len(levels) else (np.nanmin(actions), np.nanmax(actions))
    palette = colormaps["YlGnBu"].resampled(len(levels) or 256)
    panels = figure.subplots(1, len(thirds), sharey=True, squeeze=False)[0]
    nearest = np.abs(arrays["logged"][:, -1:] - thirds).argmin(1)
    for index, panel in enumerate(panels):
        mesh = panel.pcolormesh(across, up, bands[..., index], cmap=palette, vmin=low, vmax=high, rasterized=True)
        limits = {"xlim": panel.get_xlim(), "ylim": panel.get_ylim()}
        if lacking[..., index].any():
            hatch = panel.contourf(across, up, 1.0 * lacking[..., index], [0.5, 1.5], colors="none", hatches=["///"])
            hatch.set(edgecolor="#b3261e", linewidth=0)
        dots = arrays["logged"][nearest == index].T[1::-1]
        panel.plot(*dots, "o", color="white", markeredgecolor="black", markeredgewidth=0.3, markersize=2.5)
        panel.set(**limits)
        _label(panel, names[1], "" if index else names[0])
        if names[1] == SEASONS["year"][0]:
            panel.set_xlabel("")
            panel.set_xticks(15 + 30.4 * np.arange(0, 12, len(panels)), month_abbr[1 :: len(panels)])
        if len(names) > 2:
            panel.set_title(f"{names[2]} = {float(f'{thirds[index]:.3g}'):,.10g}", fontsize=10, parse_math=False)
    bar = figure.colorbar(mesh, ax=panels)
    bar.set_label(str(arrays["action"]), parse_math=False)
    if len(levels):
        shown = range(0, len(levels), -(-len(levels) // _MOST_LABELS))
        bar.set_ticks(list(shown), labels=[f"{levels[index]:,.6g}" for index in shown])
    return figure


def replay_figure(arrays: Arrays) -> "Figure":
    """Each column that the equations move, and the action: over all the held-out time, and close up."""
    from matplotlib import dates

    names = arrays["traced"].tolist()
    figure = new_figure(10, 0.8 + 2.2 * len(names))
    panels = figure.subplots(len(names), 2, sharex="col", width_ratios=(2, 1))
    for view, column in zip(("all", "close"), panels.T, strict=True):
        # No line is drawn across the time that the policy learned from.
        steps = np.diff(times := arrays[f"{view}_times"])
        gaps = np.flatnonzero(steps > 10 * np.median(steps) if len(steps) else []) + 1
        times = np.insert(times, gaps, times[gaps - 1])
        for panel, name, traces in zip(column, names, np.moveaxis(arrays[f"{view}_traces"], -1, 0), strict=True):
            for operator, trace in zip(arrays["operators"].tolist(), traces, strict=True):
                style = {"color": _COLOURS[operator], "linewidth": 0.8, "zorder": 5 - list(_COLOURS).index(operator)}
                panel.plot(times, np.insert(trace, gaps, np.nan), label=operator, **style)
            _shade(panel, times, np.insert(~arrays[f"{view}_scored"], gaps, False))
            _label(panel, "", name if view == "all" else "")
            panel.margins(x=0)
        if times.dtype.kind == "M":
            column[-1].xaxis.set_major_locator(ticks := dates.AutoDateLocator(minticks=3, maxticks=8))
            column[-1].xaxis.set_major_formatter(dates.ConciseDateFormatter(ticks))
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def costs_figure(replay: Replay) -> "Figure":
    figure, places = new_figure(10, 3.6), np.arange(len(replay.periods))
    panel, width = figure.subplots(), 0.8 / len(replay.costs)
    for index, (name, costs) in enumerate(replay.costs.items()):
        panel.bar(places - 0.4 + (index + 0.5) * width, costs, width, color=_COLOURS[name], label=name)
    every = -(-len(places) // _MOST_LABELS)
    panel.set_xticks(places[::every], replay.periods[::every], rotation=30, ha="right")
    _label(panel, f"start of the {replay.unit}", "cost")
    panel.grid(alpha=0.3, axis="y")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def _shade(panel: Any, across: np.ndarray, where: np.ndarray) -> None:
    panel.fill_between(across, 0, 1, where, color="0.9", linewidth=0, transform=panel.get_xaxis_transform())


def _label(panel: Any, across: str, up: str) -> None:
    panel.set_xlabel(across, parse_math=False)
    panel.set_ylabel(up, parse_math=False)
    panel.yaxis.set_major_formatter(_NUMBER)
