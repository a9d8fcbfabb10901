"""One run from a composed config."""

import shlex
import traceback
import warnings
from contextlib import chdir, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mftorch.cli.build import build_learner
from mftorch.cli.config import options_of
from mftorch.cli.saved import save_config, saved_config
from mftorch.cli.secrets import masked, resolved, storable
from mftorch.data.cache import Cache
from mftorch.data.files import CHECKPOINT
from mftorch.errors import InputError, MftorchError, MftorchWarning
from mftorch.experiments.evaluation.replay import Replay
from mftorch.experiments.folder import FAILURE, SUMMARY, locked, read_json, refuse_used, write_text
from mftorch.experiments.reports.plant_report import plant_lines
from mftorch.experiments.run import carry_on, run
from mftorch.experiments.text import counted, listing
from mftorch.experiments.threads import limited_threads
from mftorch.learners.base import Learner
from mftorch.learners.checkpoint import restore
from mftorch.tasks.equations import Agreement
from mftorch.tasks.logs import LogsTask

UNTAUGHT = ("cheap_only", "controller")  # the methods that spend no real step on learning
DEFAULT_STEPS = 360  # one year of the dam


def budget_of(config: DictConfig) -> tuple[int | None, int | None, float | None]:
    if config.get("method") in UNTAUGHT:
        return 0, None, None
    limits = (config.budget.episodes, config.budget.steps, config.budget.seconds)
    return (None, DEFAULT_STEPS, None) if limits == (None, None, None) else limits


def run_job(config: DictConfig, folder: Path, home: str) -> float | None:
    """The final return, which is what Hydra's optimising sweepers look for."""
    with chdir(home), limited_threads(config.threads), locked(folder):
        refuse_used(folder)
        learner = build_learner(config, home)
        if isinstance(learner.task, LogsTask):
            print(learner.task.logs)
        with closing(learner.task), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The logs cannot show", MftorchWarning)  # the result begins with that
            summary = start(learner, config, folder)
    print(result_text(summary, folder))
    return summary["eval_return"]


def start(learner: Learner, config: DictConfig, folder: Path) -> dict[str, Any]:
    save_config(config, folder)
    tests = {"eval_episodes": config.eval.episodes, "eval_points": config.eval.points}
    return run(learner, folder, *budget_of(config), **tests, progress=config.progress)


def sweep_job(config: DictConfig, folder: Path, home: str, shared: Path) -> float | None:
    """One run of a sweep: what the folder lacks is done, and a failure is recorded so that the rest go on."""
    config.progress = False
    try:
        with chdir(home), limited_threads(config.threads), locked(folder), warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "The task has no" if config.method == "high_only" else "$^", MftorchWarning
            )
            summary = _complete(config, folder, home, shared)
            (folder / FAILURE).unlink(missing_ok=True)
    except Exception as error:
        cause = masked(str(error) if isinstance(error, MftorchError) else repr(error), config)
        write_text(folder / FAILURE, f"{cause}\n\n{masked(traceback.format_exc(), config)}")
        print(f"{folder.name}: FAILED. {cause}", flush=True)
        return None
    result = "finished" if summary["eval_return"] is None else f"return {summary['eval_return']:.5g}"
    spent = "" if "logs" in summary else f" after {summary['high_steps']:,} high-fidelity steps"
    print(f"{folder.name}: {result}{spent}", flush=True)
    return summary["eval_return"]


def _complete(config: DictConfig, folder: Path, home: str, shared: Path) -> dict[str, Any]:
    if begun := (folder / CHECKPOINT).exists():
        saved, now = saved_config(folder), storable(config)
        compared = [key for key in now if key not in ("compare", "device", "progress")]
        values = resolved(config)  # which earlier versions saved
        if changed := [key for key in compared if all(_differ(one[key], saved.get(key)) for one in (now, values))]:
            raise InputError(f"{folder} holds a run with other options for {changed}. Choose another hydra.sweep.dir.")
        if (folder / SUMMARY).exists():
            return read_json(folder / SUMMARY)
    learner = build_learner(config, home)
    learner.cache = Cache(shared, OmegaConf.to_yaml(config.env, resolve=True) + f"{config.device} {config.threads}")
    with closing(learner.task):
        if not begun:
            return start(learner, config, folder)
        restore(learner, folder)
        return carry_on(learner, folder, None, None, None, None, progress=False)


def _differ(now: Any, saved: Any) -> bool:
    """An option that was added after the run was saved is no difference, unless it has been set."""
    if not (isinstance(now, dict) and isinstance(saved, dict)):
        return now != saved
    kind = options_of(now.get("_target_"))
    # Three defaults have changed since the first release.
    if (now.get("_target_"), saved.get("_target_")) == ("mftorch.Auto", "mftorch.Network"):
        saved = saved | {"_target_": "mftorch.Auto"}
        saved |= {"width": None} if (now["width"], saved["width"]) == (None, 96) else {}
    if "solver" not in saved and (now.get("low_steps", 0), saved.get("low_steps")) == (None, 20_000):
        saved = saved | {"low_steps": None}
    return now != dict.fromkeys(now) | (asdict(kind()) if kind else {}) | saved


def result_text(summary: dict[str, Any], folder: Path) -> str:
    lines = {"Return": "not measured; eval.episodes=N spends N high-fidelity episodes on that"}
    if summary["eval_return"] is not None and summary["eval_episodes"]:
        error = "" if summary["eval_standard_error"] is None else f" +/- {summary['eval_standard_error']:.2g}"
        basis = f"{summary['score']} reward of the greedy policy, {counted(summary['eval_episodes'], 'episode')}"
        lines["Return"] = f"{summary['eval_return']:.5g}{error} ({basis})"
    lines["High fidelity"] = f"{summary['high_steps']:,} steps in {counted(summary['high_episodes'], 'episode')}"
    if logged := summary["target_samples"] - summary["high_steps"]:
        lines["High fidelity"] += f", {logged:,} logged steps"
    if summary["eval_steps"]:
        lines["High fidelity"] += f"; {summary['eval_steps']:,} more steps for evaluation only"
    if logs := summary.get("logs"):
        lines = _logs_lines(logs, summary["target_samples"])
    if summary["source_samples"]:
        lines["Cheap data"] = f"{summary['source_samples']:,} source samples"
        lines["Share of weight"] = ", ".join(f"{name} {share:.0%}" for name, share in summary["shares"].items())
    elif summary["low_steps"]:
        lines["Cheap data"] = f"{summary['low_steps']:,} simulator steps"
    if chosen := summary.get("chosen"):
        judged = "" if summary["simulated_return"] is None else f", simulated return {summary['simulated_return']:.5g}"
        options = " ".join(f"learner.{name}={value}" for name, value in chosen.items())
        lines["Solver"] = f"{chosen['solver']}{judged}; {options} repeats this choice"
    if control := summary["control_variate"]:
        lines["Simulator"] = f"trust {control['trust']:.0%}"
        if "variance_ratio" in control:
            lines["Simulator"] += f", variance of the returns times {control['variance_ratio']:.2f}"
    if aside := summary["set_aside"]:
        lines["Set aside"] = (
            f"{', '.join(aside)}: misleading, so the last fit did not rely on {'them' if aside[1:] else 'it'}"
        )
    lines |= plant_lines(summary)
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    lines |= {"Run folder": str(shown), "TensorBoard": f"tensorboard --logdir {shlex.quote(str(shown))}"}
    title = f"{summary['learner']}, seed {summary['seed']}, finished in {summary['seconds']:.0f} s"
    if not logs:
        return listing(title, lines)
    replay = [str(Replay(**logs["replay"]))] if logs["replay"] else []
    return "\n".join([*logs["warnings"], listing(title, lines), *replay])


def _logs_lines(logs: dict[str, Any], transitions: int) -> dict[str, str]:
    lines = {"Learned from": f"{counted(transitions, 'transition')} of {logs['site']}"}
    if "follows" in logs:
        lines["Evidence"] = (
            f"in {logs['evident']:.0%} of its logged states; elsewhere the policy follows {logs['follows']}"
        )
        lines["Return"] = "not measured; mftorch evaluate estimates it from held-out logs"
    if agreements := [Agreement(**facts) for facts in logs.get("equations", ())]:
        lines["Equations"] = "\n".join(f"{found}; corrected, by {found.remaining:.3g}" for found in agreements)
    return lines
