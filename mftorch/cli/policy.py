"""The learner behind a saved policy, for the commands that use one."""

from pathlib import Path

from mftorch.cli.build import build_learner
from mftorch.cli.config import Line
from mftorch.cli.saved import learner_of
from mftorch.data.files import CHECKPOINT
from mftorch.errors import InputError
from mftorch.experiments.folder import CONFIG
from mftorch.learners.base import Learner
from mftorch.learners.catalogue import LEARNERS, Q_FUNCTIONS
from mftorch.learners.checkpoint import load, read, restore


def checkpoint_of(path: Path) -> Path:
    return path / CHECKPOINT if path.is_dir() else path


def saved_learner(path: Path, line: Line, with_task: bool) -> Learner:
    """The task is made again only if it is wanted, or holds code that the policy needs.

    It comes from the run's config with the `line` applied, or for a lone checkpoint from the line alone.
    """
    checkpoint = checkpoint_of(path)
    content, in_run = read(checkpoint), checkpoint.name == CHECKPOINT
    own_code = content["q"]["own_class"] or content["q"]["own_network"] or content["task"]["masked"]
    own_code = own_code or content["task"].get("controlled")
    if not (with_task or own_code or line.overrides):
        return load(path)
    if in_run and checkpoint.with_name(CONFIG).exists():
        return learner_of(checkpoint.parent, line)[0]
    if not line.sets("env"):
        raise InputError(f"{path} has no {CONFIG} to describe its task. Name it, as in env=gym env.high=CartPole-v1.")
    # Only listed names may reach Hydra, which would take other text from the file for a config.
    saved = (("learner", content["learner"], LEARNERS), ("q", content["q"]["name"], Q_FUNCTIONS))
    groups = [f"{group}={name}" for group, name, listed in saved if str(name) in listed and not line.sets(group)]
    learner = build_learner(line.plus(*groups).compose(), str(Path.cwd()))
    restore(learner, checkpoint.parent if in_run else checkpoint)
    return learner
