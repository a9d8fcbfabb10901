"""Transitions among discrete states, counted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from mftorch.data.labels import Labels
from mftorch.data.samples import Samples

_COLUMNS = ("pairs", "outcomes", "counts", "rewards", "scatter", "skew")


@dataclass(frozen=True)
class Tally:
    """One entry for each outcome that a pair has shown. With S states and A actions, a pair is `s * A + a`,
    and an outcome is the next state, plus S if the episode ended there."""

    shape: tuple[int, int]  # S and A
    pairs: np.ndarray
    outcomes: np.ndarray
    counts: np.ndarray
    rewards: np.ndarray  # their mean
    scatter: np.ndarray  # their sum of squares around it
    skew: np.ndarray  # and of cubes

    @classmethod
    def rows(cls, samples: Samples, labels: Labels, actions: int) -> Tally:
        """One entry a sample, for `join` to merge."""
        pairs = labels.numbers(samples.states) * actions + samples.actions
        outcomes = labels.numbers(samples.next_states) + labels.count * (samples.terminated > 0.5)
        ones = np.ones(len(samples))
        return cls((labels.count, actions), pairs, outcomes, ones, samples.rewards.astype(float), 0 * ones, 0 * ones)

    @classmethod
    def of(cls, samples: Samples, labels: Labels, actions: int) -> Tally:
        return cls.join([cls.rows(samples, labels, actions)])

    @classmethod
    def chain(cls, parts: Sequence[Tally]) -> Tally:
        return cls(parts[0].shape, *(np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMNS))

    @classmethod
    def join(cls, parts: Sequence[Tally]) -> Tally:
        """Equal entries merged, and all in ascending order."""
        shape, whole = parts[0].shape, cls.chain(parts)
        if not len(whole):
            return whole
        whole = whole[np.argsort(whole.pairs * 2 * shape[0] + whole.outcomes, kind="stable")]
        new = np.r_[True, (np.diff(whole.pairs) != 0) | (np.diff(whole.outcomes) != 0)]
        entry, first = new.cumsum() - 1, whole[np.flatnonzero(new)]
        counts, gaps = np.bincount(entry, whole.counts), whole.rewards - first.rewards[entry]
        shift = np.bincount(entry, whole.counts * gaps) / counts
        off = gaps - shift[entry]
        scatter = np.bincount(entry, whole.scatter + whole.counts * off * off)
        skew = np.bincount(entry, whole.skew + off * (3 * whole.scatter + whole.counts * off * off))
        return replace(first, counts=counts, rewards=first.rewards + shift, scatter=scatter, skew=skew)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, entries: np.ndarray | slice) -> Tally:
        return Tally(self.shape, *(values[entries] for values in self.arrays().values()))

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in _COLUMNS}

    def by_pair(self, values: np.ndarray | float) -> np.ndarray:
        """(S * A,) the sum over each pair's samples of their entries' `values`."""
        return np.bincount(self.pairs, self.counts * values, self.shape[0] * self.shape[1]).astype(float)

    @cached_property
    def tries(self) -> np.ndarray:
        return self.by_pair(1.0)

    @cached_property
    def ends(self) -> np.ndarray:
        return self.by_pair(self.outcomes >= self.shape[0])

    @cached_property
    def arrivals(self) -> np.ndarray:
        """(2, S) the steps that led to each state and went on, and those that ended there."""
        return np.bincount(self.outcomes, self.counts, 2 * self.shape[0]).reshape(2, -1)

    @cached_property
    def variety(self) -> float:
        """The odds against two draws of a pair agreeing; 1 if no pair was repeated."""
        tries = self.tries[self.pairs]
        alike = self.counts @ ((self.counts - 1) / np.maximum(tries - 1, 1))
        return float((self.counts[tries > 1].sum() + 1) / (alike + 0.5) - 1)

    @cached_property
    def chances(self) -> csr_array:
        """(S * A, 2 S) the share of each outcome. An untried pair's row is empty."""
        offsets = np.r_[0, np.bincount(self.pairs, minlength=len(self.tries)).cumsum()]
        shares = self.counts / self.tries[self.pairs]
        return csr_array((shares, self.outcomes, offsets), (len(self.tries), 2 * self.shape[0]))

    def lifted(self, images: np.ndarray) -> Tally:
        """This tally on finer states, of which state s looks like `images[s]`.

        Of the fine states that look alike, a step keeps to the one of the same rank. So it leaves alone the
        columns that the coarse states drop.
        """
        (coarse, actions), order = self.shape, np.argsort(images, kind="stable")
        sizes = np.bincount(images, minlength=coarse)
        firsts, ranks = sizes.cumsum() - sizes, np.empty_like(order)
        ranks[order] = np.arange(len(order)) - firsts[images[order]]
        usable = self[sizes[self.outcomes % coarse] > 0]
        offsets = np.searchsorted(usable.pairs, np.arange(coarse + 1) * actions)
        lengths = np.diff(offsets)[images]
        states = np.arange(len(images)).repeat(lengths)
        copies = usable[np.arange(len(states)) + (offsets[images] - lengths.cumsum() + lengths)[states]]
        ended, successors = np.divmod(copies.outcomes, coarse)
        outcomes = order[firsts[successors] + np.minimum(ranks[states], sizes[successors] - 1)] + len(images) * ended
        pairs = states * actions + copies.pairs % actions
        return Tally.join([replace(copies, shape=(len(images), actions), pairs=pairs, outcomes=outcomes)])
