import os
import subprocess
import sys
from pathlib import Path

import pytest

# The tests run side by side, one a core.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(variable, "1")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="for every learner that a test makes or loads without naming one")


@pytest.fixture(scope="session", autouse=True)
def default_device(pytestconfig):
    from mftorch.learners import base, checkpoint

    device, make = pytestconfig.getoption("device"), base.Learner.__init__
    make.__defaults__ = tuple(device if value == "cpu" else value for value in make.__defaults__)
    checkpoint.load.__kwdefaults__["device"] = device


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data described in docs/benchmarks.md."""
    folder = Path(os.environ.get("MFTORCH_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public data is not here; set MFTORCH_DATA to its folder")
    return folder


@pytest.fixture
def command(tmp_path):
    """Runs `mftorch` in a new process, in an empty folder."""

    def run(*arguments, ok=True):
        line = [sys.executable, "-P", "-m", "mftorch", *map(str, arguments)]
        result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        assert (result.returncode == 0) == ok, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """Follows a page of the manual in an empty folder."""
    import manual

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda page: manual.follow(page, monkeypatch, capsys)
    for path in tmp_path.glob("*.py"):  # another page may have a module of the same name
        sys.modules.pop(path.stem, None)


@pytest.fixture
def quick_loops(monkeypatch):
    """A task with a controller, limits or a history gets short solves and a briefly trained model."""
    from mftorch.models import neural_linear
    from mftorch.solvers import departure
    from mftorch.transfer import looping

    monkeypatch.setattr(neural_linear, "MOST_UPDATES", 150)
    monkeypatch.setattr(departure, "_STEPS", 2000)
    monkeypatch.setattr(looping, "_MODEL_STEPS", dict.fromkeys(looping._MODEL_STEPS, 50_000))


@pytest.fixture
def quick_tuning(monkeypatch):
    """A Gaussian process takes only a few steps toward its best hyper-parameters."""
    from mftorch.models.gps import regression

    monkeypatch.setitem(regression._STOPPING, "maxfun", 5)


@pytest.fixture
def quick_critics(monkeypatch):
    """An actor's action values are trained briefly."""
    from mftorch.solvers import critic

    monkeypatch.setattr(critic.regress, "__defaults__", (40,))
