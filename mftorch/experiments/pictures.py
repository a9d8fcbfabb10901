"""Pictures of a policy."""

from typing import TYPE_CHECKING

import numpy as np

from mftorch.learners.base import Learner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CELLS = 60


def policy_figure(learner: Learner) -> "Figure | None":
    """The greedy action and the value over a state space of two columns, with the high-fidelity samples on top."""
    layout, visited, actions = learner.task.layout, learner.target.states, learner.task.actions
    if len(layout) != 2 or learner.values is None:
        return None
    axes = [_axis(layout.low[c], layout.high[c], layout.discrete[c], visited[:, c]) for c in range(2)]
    if any(axis is None for axis in axes):
        return None
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure

    x, y = np.meshgrid(*axes)  # type: ignore[arg-type]
    grid = np.c_[x.ravel(), y.ravel()]
    values = np.ma.masked_array(learner.values(grid), ~learner.allowed(grid))
    best = values.max(1).reshape(x.shape)
    chosen = np.ma.masked_array(values.argmax(1).reshape(x.shape), best.mask)
    count = len(actions)
    labelled = actions.levels is None and count <= 10
    palette = ListedColormap(colormaps["tab10"](range(count))) if labelled else colormaps["YlGnBu"].resampled(count)

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    bar = figure.colorbar(left.pcolormesh(x, y, chosen, cmap=palette, vmin=-0.5, vmax=count - 0.5), label="action")
    shown = range(0, count, -(-count // 12))
    bar.set_ticks(list(shown), labels=[actions.labels[index] for index in shown])
    figure.colorbar(right.pcolormesh(x, y, best, cmap="viridis"), label="value")
    points = visited[:: max(1, len(visited) // 1500)].T
    for panel, title in ((left, "Greedy action"), (right, "Value")):
        panel.plot(*points, "o", color="white", markeredgecolor="black", markeredgewidth=0.3, markersize=2.5)
        panel.set(title=title, xlim=panel.collections[0].get_datalim(panel.transData).intervalx)
        panel.set_xlabel(layout.names[0], parse_math=False)
    left.set_ylabel(layout.names[1], parse_math=False)
    figure.suptitle(f"After {learner.ledger.high_steps:,} high-fidelity steps; the dots are its samples", fontsize=10)
    return figure


def _axis(low: float, high: float, discrete: bool, visited: np.ndarray) -> np.ndarray | None:
    """Points across a column's bounds or, where those are infinite or only formal, across its samples."""
    if discrete:
        return np.unique(np.linspace(low, high, _CELLS).round())
    if len(visited) and np.ptp(visited) > 0 and high / 2 - low / 2 > 100 * np.ptp(visited):
        low, high = visited.min(), visited.max()
    return np.linspace(low, high, _CELLS) if abs(low) + abs(high) < 1e18 and low < high else None
