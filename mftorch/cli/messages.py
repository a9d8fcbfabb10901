"""Errors and warnings as a person wants to read them."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mftorch.errors import MftorchError, MftorchWarning


@contextmanager
def plain_messages() -> Iterator[None]:
    """Show our own faults as one message. HYDRA_FULL_ERROR=1 brings the traceback back."""
    usual = warnings.formatwarning

    def short(message: Any, category: type[Warning], *rest: Any, **named: Any) -> str:
        return f"Warning: {message}\n" if category is MftorchWarning else usual(message, category, *rest, **named)

    warnings.formatwarning = short
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # as with `mftorch --help | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except MftorchError as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        sys.exit(130)
    finally:
        warnings.formatwarning = usual
