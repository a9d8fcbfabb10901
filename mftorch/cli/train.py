"""`mftorch [overrides]`: one run, or a sweep with -m."""

from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from mftorch.cli.config import Line, check_values, launch
from mftorch.cli.sweep import require_complete, sweep


def main(arguments: list[str]) -> None:
    line, flags = Line.parse(arguments)
    if flags or not line.multirun:
        return launch(_job, arguments)
    folder = sweep(line)
    print(f"The runs are in {folder}. See them with: mftorch report {folder}")
    require_complete(folder)


def _job(config: DictConfig) -> float | None:
    check_values(config)

    from mftorch.cli.job import run_job

    runtime = HydraConfig.get().runtime
    return run_job(config, Path(runtime.output_dir), runtime.cwd)
