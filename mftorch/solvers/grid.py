"""Stochastic dynamic programming on a grid, for known equations with a few columns.

The inputs do not depend on the action. So every level of the other columns and every action is tried under the same
draws of them, and the gaps between actions are nearly free of noise.
"""

from math import prod

import numpy as np
from scipy import stats
from scipy.sparse import csr_array

from mftorch.data.time_series import SEASONS
from mftorch.errors import InputError
from mftorch.models.q.grid import Grid, GridValues
from mftorch.solvers.solver import Problem, Solver
from mftorch.tasks.domain import legal_or_all
from mftorch.tasks.logs import LogsTask
from mftorch.worlds.driven import DrivenWorld, logged_width

# The least and the most nodes of a column that the equations move, and of an input. With fewer, a network does better.
_OWN_NODES, _INPUT_NODES = (12, 48), (5, 12)
_SEASON_NODES, _SLOW_SEASON_NODES = 96, 8  # at most for the shortest season, and for a longer one beside it
_DRAWS = 8, 30  # the least and the most at a node
_MOST_STEPS, _MOST_ROWS = 8_000_000, 32_000_000  # which take 100 to 400 MB, and about ten seconds of the equations
_LEAST_STEPS = 200_000  # a small grid has few nodes to average its noise over, and gets more draws
_CHUNK_ROWS = 100_000  # beyond this, the cost of a call no longer matters and that of memory does
_SCORE_SPACING = 0.6  # between the nodes of an input, in normal scores
_EVALUATIONS, _MOST_IMPROVEMENTS, _TOLERANCE = 30, 60, 1e-5  # of modified policy iteration (Puterman and Shin, 1978)


class GridSolver(Solver):
    name, title = "grid", "dynamic programming"
    needs_world = True
    unused_hooks = "targets", "bootstrap", "loss", "network"

    def solve(self, problem: Problem, rng: np.random.Generator) -> GridValues:
        world = problem.world
        if not isinstance(world, DrivenWorld) or (sizes := grid_sizes(world.task)) is None:
            raise InputError("solver=grid needs logs with dynamics.")
        grid = Grid([_axis(world, column, size) for column, size in enumerate(sizes)], self.domain.layout.periods)
        # Nodes are numbered by their inputs and seasons first, and then by the other columns.
        order = np.r_[world.given, world.schema.own]
        states = grid.of(order).nodes()[:, order.argsort()]
        rewards, moves, draws = self._model(world, grid, states, rng)
        barred = np.where(legal_or_all(self.domain.allowed(states)), 0, -np.inf)
        values = self._iterate(rewards, barred, moves, draws).reshape(*(len(grid.axes[c]) for c in order), -1)
        self.learner.metrics["solver/steps"] = moves.shape[1] * len(self.domain.actions)
        return GridValues(grid, values.transpose(*order.argsort(), -1).reshape(len(grid), -1))

    def _model(
        self, world: DrivenWorld, grid: Grid, states: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, csr_array, csr_array]:
        """The (S, A) mean rewards, and the transitions in two factors: from a node and an action to a draw and the
        next node of the equations' columns, and from a draw to the next node of the inputs and seasons."""
        given, own, count, hold = (
            grid.of(world.given),
            grid.of(world.schema.own),
            len(self.domain.actions),
            world.task.hold,
        )
        each = int(np.clip(_affordable(hold) / (len(grid) * count), *_DRAWS))
        each = max(each, _LEAST_STEPS // (len(grid) * count))
        origins = states[:: len(own)].repeat(each, 0)
        luck = world.luck(origins, rng, (np.arange(len(origins)) % each + rng.random(len(origins))) / each)
        draws = _sparse(*given.corners(luck.rows[-1].next_states[:, world.given]), len(given))
        rewards, chunk = np.zeros((len(grid), count)), max(1, _CHUNK_ROWS // (count * each * hold))
        targets, weights = (np.zeros((len(grid), count, each << len(own.axes)), kind) for kind in (np.int32, float))
        try:
            for first in range(0, len(grid), chunk):
                part = slice(first, first + chunk)
                nodes, actions, drawn = np.indices((len(rewards[part]), count, each)).reshape(3, -1)
                drawn += (nodes + first) // len(own) * each
                steps = world.sample(states.take(nodes + first, 0), actions, luck[drawn])
                corners, shares = own.corners(steps.next_states[:, world.schema.own])
                rewards[part] = steps.rewards.reshape(-1, count, each).mean(2)
                targets[part] = (corners + len(own) * drawn[:, None]).reshape(targets[part].shape)
                weights[part] = shares.reshape(weights[part].shape) / each
                self.learner.progress.playing(self.title, first * count * each, len(grid) * count * each)
        finally:
            self.learner.progress.close()
        return rewards, _sparse(targets.reshape(rewards.size, -1), weights, len(origins) * len(own)), draws

    def _iterate(self, rewards: np.ndarray, barred: np.ndarray, moves: csr_array, draws: csr_array) -> np.ndarray:
        gamma, worth, nodes = self.domain.gamma, np.zeros(len(rewards)), np.arange(len(rewards))

        def onward(matrix: csr_array) -> np.ndarray:
            return gamma * (matrix @ (draws @ worth.reshape(draws.shape[1], -1)).ravel())

        for _ in range(self.learner.settings.iterations or _MOST_IMPROVEMENTS):
            values = rewards + onward(moves).reshape(rewards.shape)
            best = (values + barred).argmax(1)
            change, worth = values[nodes, best] - worth, values[nodes, best]
            if np.ptp(change) <= _TOLERANCE * np.ptp(worth):
                break
            paid, followed = rewards[nodes, best], moves[nodes * rewards.shape[1] + best]
            for _ in range(_EVALUATIONS):
                worth = paid + onward(followed)
        # What further iterations would add is nearly the same everywhere.
        return values + (gamma / (1 - gamma) * np.median(change) if gamma < 1 else 0)


def _affordable(hold: int) -> float:
    return min(_MOST_STEPS, _MOST_ROWS / hold)


def _sparse(columns: np.ndarray, weights: np.ndarray, width: int) -> csr_array:
    """From the (N, K) entries of each row."""
    starts = np.arange(len(columns) + 1, dtype=np.int32) * columns.shape[1]
    return csr_array((weights.ravel(), columns.ravel(), starts), (len(columns), width))


def grid_sizes(task: LogsTask) -> list[int] | None:
    """The nodes of each column in the finest grid that can be afforded, or None if even the coarsest cannot."""
    assert task.equations is not None
    schema, layout, sizes = task.equations.schema, task.layout, np.ones(len(task.layout), int)
    if {SEASONS["week"][0], SEASONS["day"][0]} <= set(layout.names):  # the hours would be on both axes
        return None
    moves = np.abs(layout.difference(task.target.next_states, task.target.states))
    cycles = {column: layout.periods[column] / max(np.median(moves[:, column]), 1e-9) for column in schema.seasons}
    for rank, column in enumerate(sorted(cycles, key=cycles.__getitem__)):
        sizes[column] = min(round(cycles[column]), _SLOW_SEASON_NODES if rank else _SEASON_NODES)
    for share in np.linspace(1, 0, 15):
        for columns, (least, most) in ((schema.own, _OWN_NODES), (schema.inputs, _INPUT_NODES)):
            sizes[columns] = round(least * (most / least) ** share)
        if prod(sizes.tolist()) * len(task.actions) * _DRAWS[0] <= _affordable(task.hold):
            return sizes.tolist()
    return None


def _axis(world: DrivenWorld, column: int, size: int) -> np.ndarray:
    logged, period = world.task.target.states[:, column], world.task.layout.periods[column]
    if column in world.schema.seasons:  # where a step ends on a node, the clock is not blurred
        return logged[0] + np.arange(size) * period / size
    values = (world.rows.states if column in world.schema.inputs else world.reached)[:, column]
    if len(distinct := np.unique(values)) <= size:
        return distinct
    if period:
        return values.min() + np.arange(size) * period / size
    if column in world.schema.inputs:
        return np.unique(np.quantile(values, stats.norm.cdf(_SCORE_SPACING * (np.arange(size) - (size - 1) / 2))))
    # Nearly even across the logged range, and ever wider beyond it.
    centre, width = (logged.min() + logged.max()) / 2, logged_width(logged, values)
    first, last = np.arcsinh((distinct[[0, -1]] - centre) / width)
    return (centre + width * np.sinh(np.linspace(first, last, size))).clip(distinct[0], distinct[-1])
