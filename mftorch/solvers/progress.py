"""Telling the user what the cheap phase is doing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from mftorch.data.cache import NO_CACHE


class Progress:
    """Shows a solver's work on the console, if `shown`. A run also logs its scores and saves its state through this."""

    def __init__(self) -> None:
        self.shown = True
        self.log: Callable[[int, float], object] | None = None  # takes the steps played in all, and the score
        self.save: Callable[[bool], object] | None = None  # is told whether resuming from here would be exact
        self.tape = NO_CACHE  # keeps a slow simulator's samples until the round is saved
        self._bar: tqdm | None = None
        self._sampled: list[int] = []  # the steps done and in all, while a fixed batch is gathered

    def say(self, text: str) -> None:
        if self.shown:
            tqdm.write(text, sys.stderr)

    def playing(self, title: str, done: int, total: int) -> None:
        """A solve that takes only a moment shows no bar."""
        if self._bar is None:
            shown = {"disable": not self.shown, "delay": 2, "mininterval": 0.5 if sys.stderr.isatty() else 10}
            self._bar = tqdm(desc=title, initial=done, unit=" steps", unit_scale=True, leave=False, **shown)
        self._bar.total = total
        self._bar.update(done - self._bar.n)

    @contextmanager
    def sampling(self, done: int, total: int) -> Iterator[None]:
        """Meanwhile, the bar follows the simulator's steps."""
        self._sampled = [done, total]
        try:
            yield
        finally:
            self._sampled = []
            self.close()

    def stepped(self, steps: int) -> None:
        if self._sampled:
            self._sampled[0] = min(self._sampled[0] + steps, self._sampled[1])
            self.playing("sampling the simulator", *self._sampled)

    def scored(self, steps: int, score: float) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"simulated return {score:.5g}", refresh=False)
        if self.log is not None:
            self.log(steps, score)

    def savable(self, exact: bool) -> None:
        if self.save is not None:
            self.save(exact)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
