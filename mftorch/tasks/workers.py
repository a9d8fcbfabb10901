"""Worker processes that each hold one object and call its methods, on Gymnasium's AsyncVectorEnv."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

import gymnasium as gym

from mftorch.errors import InputError, MftorchError

type Job = tuple[Any, ...] | None  # a method's arguments, or None for no call

_SECONDS_TO_CLOSE = 5


class Workers:
    """`count` processes, which start when first needed. Each calls `make`, whose result must have a `close`."""

    def __init__(self, make: Callable[[], Any], count: int, role: str):
        self.make, self.count, self.role = make, count, role
        self._vector: Any = None
        self._ensured: tuple[Any, ...] = ()

    def ensure(self, method: str, *arguments: Any) -> None:
        """Have every worker call the method, unless this is what they were last asked to ensure."""
        if self._vector is None or self._ensured != (method, *arguments):
            self.map(method, [arguments] * self.count)
            self._ensured = (method, *arguments)

    def map(self, method: str, jobs: Sequence[Job]) -> list[Any]:
        """The method's result for each job. Job `i` is always done by worker `i % count`, in order."""
        try:
            shares = (self._vector or self._start()).call("work", method, jobs)
        except EOFError, ConnectionError:
            processes = self._vector.processes if self._vector else []
            self.close()
            codes = {process.exitcode for process in processes} - {0, -signal.SIGTERM}
            ending = "".join(f", with exit code {code}" for code in codes)
            raise MftorchError(f"{self.role} ended its worker process{ending}. Try it with workers=1.") from None
        except BaseException:
            self.close()
            raise
        for failure in (share for share in shares if isinstance(share, _Failure)):
            self.close()
            raise failure.error(self.role)
        return [shares[index % self.count][index // self.count] for index in range(len(jobs))]

    def close(self) -> None:
        """End the processes. Another job would start new ones."""
        if self._vector is not None:
            self._vector = None
            self._stop()

    def _start(self) -> Any:
        # Forking would copy the user's threads and the open connection to their plant, and spawning would run
        # their script again. Loky's start method does neither, and registers itself when it is imported.
        import joblib.externals.loky.backend.context  # noqa: F401

        if multiprocessing.current_process().daemon:
            raise InputError(f"{self.role} cannot have workers inside a daemon process, such as a Pool's.")
        makers = [partial(_Worker, self.make, slice(index, None, self.count)) for index in range(self.count)]
        self._vector = gym.vector.AsyncVectorEnv(makers, shared_memory=False, context="loky")
        # This also runs when nothing refers to the workers any more, and when Python exits.
        self._stop = Finalize(self, _stop, (self._vector,), exitpriority=10)
        return self._vector


def _stop(vector: Any) -> None:
    """The vector environment's own `close` waits for answers, which a busy or dead worker would not give."""
    vector.closed = True
    for process in vector.processes:
        process.terminate()
    for process in vector.processes:
        process.join(_SECONDS_TO_CLOSE)
        if process.is_alive():
            os.kill(process.pid, signal.SIGKILL)
            process.join()


@dataclass(frozen=True)
class _Failure:
    """An exception as text, because not every exception can be pickled."""

    cause: str
    ours: bool
    trace: str

    def error(self, role: str) -> MftorchError:
        if self.ours:
            return InputError(self.cause)
        return MftorchError(f"{role} failed in a worker process: {self.cause}\n\n{self.trace}")


class _Worker(gym.Env):
    """Makes its object with the first job: the vector environment also builds one of these in the parent."""

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self, make: Callable[[], Any], share: slice):
        self.make, self.share = make, share
        self.held: Any = None

    def work(self, method: str, jobs: Sequence[Job]) -> list[Any] | _Failure:
        try:
            if self.held is None:
                # The parent decides when to stop, and an exit lets the vector environment call `close`.
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                signal.signal(signal.SIGTERM, lambda *_: sys.exit())
                # A daemon may start no process, and a simulator may need one for its solver. `_stop` ends the workers.
                multiprocessing.current_process().daemon = False
                self.held = self.make()
            return [None if job is None else getattr(self.held, method)(*job) for job in jobs[self.share]]
        except Exception as error:
            ours = isinstance(error, InputError)
            return _Failure(str(error) if ours else repr(error), ours, traceback.format_exc().strip())

    def close(self) -> None:
        if self.held is not None:
            self.held.close()
