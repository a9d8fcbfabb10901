"""One run from a composed config."""

import shlex
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from mftorch.cli.build import build_learner
from mftorch.data.files import replacing
from mftorch.experiments.run import refuse_used, run
from mftorch.settings import checked

DEFAULT_EPISODES = 2


def run_job(config: DictConfig, folder: Path, home: str) -> dict[str, Any]:
    torch.set_num_threads(checked("threads", config.threads, int, 1))
    learner = build_learner(config, home)
    episodes, steps = config.budget.episodes, config.budget.steps
    if episodes is None and steps is None:
        episodes = DEFAULT_EPISODES
    refuse_used(folder)
    with replacing(folder / "config.yaml") as file:
        file.write(OmegaConf.to_yaml(config, resolve=True).encode())
    summary = run(learner, folder, episodes, steps, config.eval.episodes, config.progress)
    print(result_text(summary, folder))
    return summary


def result_text(summary: dict[str, Any], folder: Path) -> str:
    lines = {"Return": "not measured; eval.episodes=N spends N high-fidelity episodes on that"}
    if summary["eval_return"] is not None:
        error = "" if summary["eval_standard_error"] is None else f" +/- {summary['eval_standard_error']:.2g}"
        basis = f"{summary['score']} reward of the greedy policy, {summary['eval_episodes']} episodes"
        lines["Return"] = f"{summary['eval_return']:.5g}{error} ({basis})"
    lines["High fidelity"] = f"{summary['high_steps']:,} steps in {summary['high_episodes']:,} episodes"
    if logged := summary["target_samples"] - summary["high_steps"]:
        lines["High fidelity"] += f", {logged:,} logged steps"
    if summary["eval_steps"]:
        lines["High fidelity"] += f"; {summary['eval_steps']:,} more steps for evaluation only"
    if summary["source_samples"]:
        lines["Cheap data"] = f"{summary['source_samples']:,} source samples"
        lines["Share of weight"] = ", ".join(f"{name} {share:.0%}" for name, share in summary["shares"].items())
    elif summary["low_steps"]:
        lines["Cheap data"] = f"{summary['low_steps']:,} simulator steps"
    if control := summary["control_variate"]:
        lines["Simulator"] = (
            f"trust {control['trust']:.0%}, variance of the returns times {control['variance_ratio']:.2f}"
        )
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    lines |= {"Run folder": str(shown), "TensorBoard": f"tensorboard --logdir {shlex.quote(str(shown))}"}
    title = f"{summary['learner']}, seed {summary['seed']}, finished in {summary['seconds']:.0f} s"
    return "\n".join([title, *(f"  {name:<17}{text}" for name, text in lines.items())])
