"""Sweeps, on whichever of Hydra's launchers the user chose."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from mftorch.cli.config import Line, launch, quoted
from mftorch.errors import InputError, MftorchError
from mftorch.experiments.folder import SWEEP, locked, read_json, write_json
from mftorch.settings import checked

_LONGEST_LOCAL_MINUTES = 365 * 24 * 60


def sweep(line: Line, facts: dict[str, Any] | None = None) -> Path:
    """Run whatever the sweep's folder still lacks, and return the folder. `facts` go into its sweep.json."""
    config, overrides = line.compose(with_hydra=True), line.parsed()
    own = [override for override in overrides if not override.key_or_group.startswith("hydra")]
    command = sorted(str(override.input_line) for override in own)
    folder = _folder(config, command)
    # A run's folder is named after the swept values alone, so that it is found again.
    fixed = ",".join(quoted(override.key_or_group) for override in overrides if not override.is_sweep_override())
    line = replace(line, multirun=True).plus(
        f"hydra.sweep.dir={quoted(folder.resolve())}",
        f"hydra.job.config.override_dirname.exclude_keys=[{fixed}]",
        "hydra.hydra_logging.root.level=WARNING",
    )
    if str(config.hydra.launcher._target_).endswith("submitit_launcher.LocalLauncher"):
        line = line.plus(*_local_limits(line, config))
    with locked(folder):
        swept = [override.get_key_element() for override in overrides if override.is_sweep_override()]
        record = {"command": command, "swept": swept, "launched": False, "finished": False} | (facts or {})
        write_json(folder / SWEEP, record)
        launch(_job, line)
        write_json(folder / SWEEP, record | {"launched": True, "finished": not _failures(folder)})
    return folder


def _local_limits(line: Line, config: DictConfig) -> list[str]:
    """Left alone, submitit would start every job at once, and end each after an hour."""
    from joblib import cpu_count

    limits = {"hydra.launcher.timeout_min": _LONGEST_LOCAL_MINUTES}
    if "max_batch_size" in config.hydra.sweeper:
        limits["hydra.sweeper.max_batch_size"] = max(1, cpu_count() // checked("threads", config.threads, int, 1))
    return [f"{key}={value}" for key, value in limits.items() if not line.sets(key)]


def require_complete(folder: Path) -> None:
    if failures := _failures(folder):
        raise MftorchError(f"{len(failures)} runs failed: {', '.join(failures)}. The same command tries them again.")


def _failures(folder: Path) -> list[str]:
    from mftorch.experiments.results import read_results

    return [run.folder.name for run in read_results(folder).runs if run.failure]


def _folder(config: DictConfig, command: list[str]) -> Path:
    """The chosen folder or else, if this command was interrupted before, that sweep's. A finished sweep is
    never reused unasked, because the user's code may have changed since."""
    folder, raw = Path(config.hydra.sweep.dir), OmegaConf.to_container(config.hydra.sweep)
    if "${unique:}" in str(raw):
        for path in sorted(folder.parent.glob(f"*/{SWEEP}"), reverse=True):
            try:
                earlier = read_json(path)
            except InputError:
                continue
            if earlier["command"] == command and not earlier["finished"]:
                print(f"Going on with the unfinished sweep in {path.parent}. Move that folder away to start afresh.")
                return path.parent
    return folder


def _job(config: DictConfig) -> float | None:
    from mftorch.cli.job import sweep_job

    hydra = HydraConfig.get()
    return sweep_job(config, Path(hydra.runtime.output_dir), hydra.runtime.cwd, Path(hydra.sweep.dir) / ".shared")
