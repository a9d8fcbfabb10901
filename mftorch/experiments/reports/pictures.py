"""Pictures of one learner: its policy, and where it trusts its sources."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from mftorch.learners.base import Learner
from mftorch.models.q.actor import Actor

_CELLS = 60
_DOTS = 1500


def details(learner: "Learner") -> dict[str, np.ndarray]:
    """Everything that the pictures need, so that a report can draw them without the user's code."""
    layout, visited, actions = learner.task.layout, learner.target.states, learner.task.actions
    arrays = {"names": np.array(layout.names[:2]), "visited": visited[:: 1 + len(visited) // _DOTS, :2]}
    axes = [_axis(layout.low[c], layout.high[c], layout.discrete[c], visited[:, c]) for c in range(min(len(layout), 2))]
    # A policy from time series is drawn as rule curves instead, and one in a loop depends on more than the state.
    plain = learner.domain.guard is None and learner.task.loop is None
    if len(layout) == 2 and learner.values is not None and plain and all(map(len, axes)):
        x, y = np.meshgrid(*axes)
        grid = np.c_[x.ravel(), y.ravel()]
        if isinstance(learner.values, Actor):  # the picture shows an action's first part
            value, action = learner.values.quadratic(grid).value, learner.values(grid)[:, 0]
        else:
            values = np.where(learner.domain.allowed(grid), learner.values(grid), -np.inf)
            value, action = values.max(-1), values.argmax(-1)
        arrays |= {"x": x, "y": y, "value": value.reshape(x.shape), "action": action.reshape(x.shape)}
        arrays |= {"action_labels": np.array(actions.labels), "ordered": np.array(actions.levels is not None)}
    return arrays | learner.details


def policy_figure(arrays: Mapping[str, np.ndarray]) -> "Figure | None":
    """The greedy action and the value over a state space of two columns."""
    if "action" not in arrays:
        return None
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap

    x, y, labels = arrays["x"], arrays["y"], arrays["action_labels"]
    value, count = np.ma.masked_invalid(arrays["value"]), len(labels)
    ordered = arrays["ordered"] or count > 10
    palette = colormaps["YlGnBu"].resampled(count) if ordered else ListedColormap(colormaps["tab10"](range(count)))
    figure = new_figure(10, 4.2)
    left, right = figure.subplots(1, 2, sharey=True)
    chosen = np.ma.masked_array(arrays["action"], value.mask)
    if chosen.dtype.kind == "f":
        figure.colorbar(left.pcolormesh(x, y, chosen, cmap="YlGnBu"), label=labels[0])
    else:
        bar = figure.colorbar(left.pcolormesh(x, y, chosen, cmap=palette, vmin=-0.5, vmax=count - 0.5), label="action")
        shown = list(range(0, count, -(-count // 12)))
        bar.set_ticks(shown, labels=labels[shown].tolist())
    figure.colorbar(right.pcolormesh(x, y, value, cmap="viridis"), label="value")
    for panel, title in ((left, "Greedy action"), (right, "Value")):
        panel.set(title=title, xlim=panel.get_xlim(), ylim=panel.get_ylim())
        panel.plot(
            *arrays["visited"].T, "o", color="white", markeredgecolor="black", markeredgewidth=0.3, markersize=2.5
        )
        panel.set_xlabel(arrays["names"][0], parse_math=False)
    left.set_ylabel(arrays["names"][1], parse_math=False)
    figure.supxlabel("The dots are high-fidelity samples.", fontsize=9)
    return figure


def sources_figure(arrays: Mapping[str, np.ndarray]) -> "Figure | None":
    """Each source's samples over the first two state columns: how far they were moved, and their weights."""
    if "source_names" not in arrays:
        return None
    names, columns = arrays["source_names"], arrays["names"]
    figure = new_figure(10, 0.8 + 2.1 * len(names))
    panels = figure.subplots(len(names), 3, sharex=True, sharey=True, squeeze=False)
    moved = ("magma_r", 1, "std. dev.")
    views = [
        ("Reward corrected by", *moved),
        ("Next state corrected by", *moved),
        ("Transition weight", "RdBu", 2, "weight"),
    ]
    for column, (title, palette, top, unit) in enumerate(views):
        for index in np.argsort(names):
            panel, rows = panels[np.sort(names).tolist().index(names[index]), column], arrays["source_index"] == index
            states = arrays["source_states"][rows]
            height = states[:, 1] if len(columns) > 1 else arrays["source_actions"][rows]
            colours = arrays["source_trust"][rows, column]
            dots = panel.scatter(states[:, 0], height, c=colours, s=7, cmap=palette, vmin=0, vmax=top, rasterized=True)
            panel.set_facecolor("0.8")
            if column == 0:
                panel.set_ylabel(f"{names[index]}\n{columns[1] if len(columns) > 1 else 'action'}", parse_math=False)
        panels[-1, column].set_xlabel(columns[0], parse_math=False)
        figure.colorbar(dots, ax=panels[0, column], location="top", label=f"{title} ({unit})" if top == 1 else title)
    return figure


def new_figure(width: float, height: float) -> "Figure":
    """A figure that pyplot, and so the user's own plotting, knows nothing about."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def pixels(figure: "Figure") -> np.ndarray:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())


def _axis(low: float, high: float, discrete: bool, visited: np.ndarray) -> np.ndarray:
    """Points across a column's bounds or, where those are infinite or only formal, across its samples."""
    if discrete:
        return np.unique(np.linspace(low, high, _CELLS).round())
    if len(visited) and np.ptp(visited) > 0 and high / 2 - low / 2 > 100 * np.ptp(visited):
        low, high = visited.min(), visited.max()
    return np.linspace(low, high, _CELLS) if abs(low) + abs(high) < 1e18 and low < high else np.zeros(0)
