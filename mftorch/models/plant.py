"""A model of a plant whose observations leave something out: the next one, from the past ones and the past actions.

This is a nonlinear autoregression with exogenous inputs (NARX). What it fails to predict in a recorded episode, such
as noise, a load or a new set-point, is that episode's disturbance. Playing the disturbance again under other actions
shows what those would have led to (Buesing et al., 2019).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from mftorch.data.layout import Layout
from mftorch.data.samples import Samples
from mftorch.models.neural_linear import LastLayer, NeuralLinear
from mftorch.models.scaling import Scaling
from mftorch.models.termination import Termination

if TYPE_CHECKING:
    from mftorch.tasks.actions import ActionCodec

_PRESENT, _PAST, ACTIONS, PRODUCTS = range(4)
_MOST_PRODUCTS = 128
_RATES = 1 / np.array([4.0, 12.0, 36.0])[:, None]  # of the moving averages that reach beyond the lags
_ALIKE = 0.5  # the least correlation of the sources' rewards with the real ones
_MARGIN = 0.05  # of a state's spread
_BEYOND = 0.5  # of the range of the states seen: how far a modelled one may leave it


@dataclass(frozen=True)
class Regressors:
    """A past is an array (N, S, C): in each of S slots a scaled state, its action, and how far the slot is filled.
    The slots hold the last `lags` steps and then moving averages. An episode's first past is all zeros."""

    scaling: Scaling
    actions: "ActionCodec"
    usual: np.ndarray  # the mean coordinates of an action
    lags: int

    def empty(self, count: int) -> np.ndarray:
        return np.zeros((count, self.lags + len(_RATES), self.scaling.width + len(self.usual) + 1))

    def step(self, past: np.ndarray, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The (N, F) inputs from which to predict these steps, and the past after them."""
        parts = self.scaling(states), self.actions.coordinates(actions) - self.usual, np.ones((len(states), 1))
        now, width, shown = np.concatenate(parts, 1)[:, None], self.scaling.width, past.copy()
        shown[..., :width] -= past[..., -1:] * now[..., :width]
        means = past[:, self.lags :]
        after = np.concatenate([now, past[:, : self.lags - 1], means + _RATES * (now - means)], 1)
        inputs = [now[:, 0, :-1], shown.reshape(len(past), -1)]
        if self._products:
            taken = np.concatenate([now, past], 1)[..., width:-1, None]
            inputs.append((taken * now[:, :, None, :width]).reshape(len(past), -1))
        return np.concatenate(inputs, 1), after

    def of(self, episodes: Samples) -> np.ndarray:
        """(N, F) the inputs of recorded steps."""
        past, inputs = self.empty(int(episodes.last.sum())), np.zeros((len(episodes), len(self.groups)))
        number, order = episodes.episode, np.argsort(ages := episodes.ages, kind="stable")
        for rows in np.split(order, np.bincount(ages).cumsum()[:-1]) if len(episodes) else ():
            own = number[rows]
            inputs[rows], past[own] = self.step(past[own], episodes.states[rows], episodes.actions[rows])
        return inputs

    @property
    def groups(self) -> np.ndarray:
        """(F,) what each input tells of."""
        width, actions = self.scaling.width, [ACTIONS] * len(self.usual)
        slots = ([_PAST] * width + actions + [_PAST]) * (self.lags + len(_RATES))
        return np.array([_PRESENT] * width + actions + slots + [PRODUCTS] * self._products)

    @property
    def _products(self) -> int:
        """The number of products of an action and a column of the present state, if they are few. With them a last
        layer can move an effect that depends on the state to another delay."""
        count = (1 + self.lags + len(_RATES)) * len(self.usual) * self.scaling.width
        return count * (count <= _MOST_PRODUCTS)

    def paying(self, inputs: np.ndarray, next_states: np.ndarray) -> np.ndarray:
        """The inputs of a reward: the step, and the action before it."""
        width, size = self.scaling.width, len(self.usual)
        before = inputs[:, 2 * width + size : 2 * (width + size)]
        return np.concatenate([inputs[:, : width + size], before, self.scaling(next_states)], 1)


@dataclass(frozen=True)
class Recorded:
    """Episodes to play again."""

    episodes: Samples
    disturbances: np.ndarray  # (N, D)


class PlantModel:
    """Trained on the episodes of each of the `sources`. With none, it takes its scales from the `real` steps, and
    `fitted` must teach it the rest. `pay` gives steps their known reward. The rewards are those of `like`, a model of
    sources whose moves were no use, if they follow the real ones."""

    def __init__(
        self,
        sources: Sequence[Samples],
        real: Samples,
        layout: Layout,
        actions: "ActionCodec",
        lags: int,
        pay: Callable[[Samples], Samples] | None,
        rng: np.random.Generator,
        device: torch.device,
        like: "PlantModel | None" = None,
    ):
        steps, self.layout, self.pay, self.device = Samples.join(sources or [real]), layout, pay, device
        numbers = np.repeat(np.arange(len(sources)), [len(part) for part in sources]) if sources else None
        usual = actions.coordinates(steps.actions).mean(0)
        self.regressors: Regressors = (
            like.regressors if like else Regressors(Scaling.of(layout, steps.states), actions, usual, lags)
        )
        inputs, changes = self.regressors.of(steps), self.changes(steps)
        self.moves = NeuralLinear(inputs, changes, numbers, True, rng, device)
        self.rewards: NeuralLinear | None = like.rewards if like and like.pays_like(real) else None
        if pay is None and self.rewards is None:
            rows, own = _ordinary(steps), np.zeros(len(steps), int) if numbers is None else numbers
            paying = self.regressors.paying(inputs, steps.next_states)[rows]
            own = np.unique(own[rows], return_inverse=True)[1]
            self.rewards = NeuralLinear(paying, steps.rewards[rows, None], own, False, rng, device)
        self.cheap = Recorded(steps[:0], changes[:0])
        if numbers is not None:
            self.cheap = Recorded(steps, changes - self.moves.expected(inputs, numbers))

    def fitted(self, real: Samples) -> "Plant":
        """What these real steps, which may be none, make of the model."""
        if not len(real):
            real = self.cheap.episodes[:0]
        inputs, changes, rows, paid = self.regressors.of(real), self.changes(real), _ordinary(real), None
        moves = self.moves.adapted(inputs, changes, self.regressors.groups)
        if self.rewards is not None:
            paying = self.regressors.paying(inputs, real.next_states)[rows]
            paid = self.rewards.adapted(paying, real.rewards[rows, None], np.zeros(paying.shape[1], int))
        return Plant(self, moves, paid, Recorded(real, changes - self.moves.features(inputs) @ moves.mean))

    def of_source(self, number: int) -> "Plant":
        """The numbered source in the place of the real system."""
        plant = self.fitted(self.cheap.episodes[:0])
        plant.moves = plant.moves._replace(mean=self.moves.heads[number])
        if self.rewards and plant.rewards:
            plant.rewards = plant.rewards._replace(mean=self.rewards.heads[min(number, len(self.rewards.heads) - 1)])
        return plant

    def features(self, episodes: Samples) -> np.ndarray:
        return self.moves.features(self.regressors.of(episodes))

    def pays_like(self, real: Samples) -> bool:
        if self.rewards is None or not real.rewards.std():
            return True
        features = self.rewards.features(self.regressors.paying(self.regressors.of(real), real.next_states))
        expected = features @ self.rewards.heads.mean(0)[:, 0]
        return bool(expected.std() and np.corrcoef(expected, real.rewards)[0, 1] > _ALIKE)

    def changes(self, steps: Samples) -> np.ndarray:
        return self.layout.difference(steps.next_states, steps.states)


class Plant:
    """A model with its beliefs about the real last layers."""

    def __init__(self, model: PlantModel, moves: LastLayer, rewards: LastLayer | None, real: Recorded):
        self.model, self.moves, self.rewards, self.real = model, moves, rewards, real
        steps = Samples.join([model.cheap.episodes, real.episodes])
        low, high = (
            np.minimum(steps.states, steps.next_states).min(0),
            np.maximum(steps.states, steps.next_states).max(0),
        )
        # A set-point only jumps, and one episode's jumps must not carry another's to a level that is never asked for.
        unexplained = np.r_[model.cheap.disturbances, real.disturbances].var(0) > model.changes(steps).var(0) / 2
        beyond = _BEYOND * (high - low) * ~(unexplained & (model.moves.usual == 0))
        self.bounds, self.endings = (low - beyond, high + beyond), None
        self.most_paid = steps.rewards.max()  # a policy would seek out every place where the model overshoots
        # To keep from a limit: about one usual step, by which an extrapolation can easily be off.
        usual = model.moves.usual * ~model.layout.discrete
        self.margin = np.hypot(_MARGIN * steps.states.std(0) * (usual > 0), usual)
        if steps.terminated.any():
            self.endings = Termination(steps, model.regressors.scaling, np.random.default_rng(0), model.device)

    def step(
        self,
        inputs: np.ndarray,
        states: np.ndarray,
        actions: np.ndarray,
        layers: Sequence[np.ndarray],
        disturbances: np.ndarray,
    ) -> Samples:
        """Each step has last layers of its own: (N, P, D) for the moves and, unless they are known, for the rewards."""
        model, layout = self.model, self.model.layout
        shift = (model.moves.features(inputs)[:, None] @ layers[0])[:, 0] + disturbances
        reached = layout.moved(states, np.where(layout.discrete, shift.round(), shift))
        reached = np.where(layout.discrete | (layout.periods > 0), reached, reached.clip(*self.bounds))
        steps = Samples.independent(states, actions, np.zeros(len(states)), reached, np.zeros(len(states)))
        if model.rewards is not None:
            features = model.rewards.features(model.regressors.paying(inputs, reached))
            steps = replace(steps, rewards=(features * layers[1][..., 0]).sum(1).clip(max=self.most_paid))
        if self.endings is not None:
            steps = self.endings.settled(replace(steps, next_states=states), steps.rewards, reached)
        return steps if model.pay is None else model.pay(steps)

    def repeated(self, episodes: Samples, draws: int, rng: np.random.Generator) -> Samples:
        """`draws` repeats of each recorded step in turn, from its past, with disturbances of the cheap episodes."""
        rows, disturbances = np.arange(len(episodes)).repeat(draws), self.model.cheap.disturbances
        layers, steps = [layer.mean[None] for layer in (self.moves, self.rewards) if layer], episodes[rows]
        inputs = self.model.regressors.of(episodes)[rows]
        return self.step(inputs, steps.states, steps.actions, layers, rng.choice(disturbances, len(rows)))


def _ordinary(steps: Samples) -> np.ndarray:
    """(N,) the steps from which to learn rewards. An ending often brings a prize of its own."""
    return (steps.terminated == 0) | steps.terminated.all()
