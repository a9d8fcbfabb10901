"""The number of CPU threads, on which the last digits of a result depend."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits

from mftorch.settings import checked


@contextmanager
def limited_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    with threadpool_limits(threads := checked("threads", count, int, 1)):
        torch.set_num_threads(threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)
