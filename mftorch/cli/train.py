"""`mftorch [overrides]`: one run, or a sweep with -m."""

from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from mftorch.cli.config import launch


def _job(config: DictConfig) -> Any:
    from mftorch.cli.job import run_job

    runtime = HydraConfig.get().runtime
    return run_job(config, Path(runtime.output_dir), runtime.cwd)


def main(arguments: list[str]) -> None:
    launch(_job, arguments)
