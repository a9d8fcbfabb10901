"""Every feature as a command and as a Python program. Later ones use the runs that earlier ones leave."""

from typing import NamedTuple

LOG_ROWS = 5000  # in the usual source; the target's logs and the held-out ones have a tenth as many


class Feature(NamedTuple):
    """`{n}` stands for the size. A program has mftorch as `m`."""

    name: str
    unit: str
    usual: int
    command: str | None
    program: str | None


_TASK = "m.envs.puddle_drift_task()"
_STEPS = 100
_FITTED = "low_steps=20000"  # scripts/solver/benchmark.py times the solvers that play

FEATURES = [
    *(
        Feature(
            f"Learn with {kind}",
            "real steps",
            _STEPS,
            f"env=puddle_drift learner={kind.lower()} learner.{_FITTED} budget.steps={{n}} "
            f"hydra.run.dir=command/{kind}",
            f"m.run(m.{kind}({_TASK}, {_FITTED}), 'program/{kind}', steps={{n}})",
        )
        for kind in ("IWFQI", "MFMC")
    ),
    Feature(
        "Fit tables of transitions",
        "source rows",
        LOG_ROWS,
        "env=gym env.target=target.csv env.sources=[source.csv] env.gamma=0.9 hydra.run.dir=command/logs",
        "m.run(m.IWFQI(m.Task(target='target.csv', sources=['source.csv'], gamma=0.9)), 'program/logs')",
    ),
    Feature(
        "Fit two of ten sites' time series",
        "rows",
        LOG_ROWS,
        "env=logs env.files=series.csv env.target=lake_0 env.sources=[lake_1] env.site=site env.time=time "
        "env.state=[level,inflow] env.action=action env.reward=reward env.action_levels=4 env.gamma=0.9",
        "m.IWFQI(m.LogsTask('series.csv', 'lake_0', ['lake_1'], site='site', time='time', state=['level', 'inflow'], "
        "action='action', reward='reward', action_levels=4, gamma=0.9)).fit()",
    ),
    Feature(
        "Resume, and score again",
        "real steps held",
        _STEPS,
        "resume command/IWFQI eval.episodes=50",
        f"m.resume('program/IWFQI', {_TASK}, eval_episodes=50)",
    ),
    Feature(
        "Load, and predict a batch",
        "observations",
        10_000,
        None,
        "import numpy; m.load('program/MFMC').predict(numpy.random.default_rng(0).uniform(0, 10, ({n}, 2)))",
    ),
    Feature(
        "Pilot",
        "episodes",
        3,
        f"pilot env=puddle_drift learner.{_FITTED} budget.episodes={{n}}",
        f"m.pilot(m.MFMC({_TASK}, {_FITTED}), 'program/pilot', {{n}})",
    ),
    Feature(
        "Evaluate in the environment",
        "episodes",
        10,
        "evaluate command/MFMC --episodes {n}",
        f"m.evaluate_online(m.load('program/MFMC', {_TASK}), {{n}})",
    ),
    Feature(
        "Evaluate from logs",
        "rows",
        LOG_ROWS // 10,
        "evaluate command/logs --logs held_out.csv",
        "m.evaluate_offline(m.load('program/logs'), 'held_out.csv')",
    ),
    Feature(
        "Export a table",
        "cells",
        10_000,
        "export command/MFMC command.csv --grid x=1:{n}:1 --grid y=5",
        "m.export_table(m.load('program/MFMC'), 'program.csv', dict(x=range(1, {n} + 1), y=5))",
    ),
    Feature(
        "Export to ONNX",
        "real steps held",
        _STEPS,
        "export command/MFMC command.onnx",
        "m.export_onnx(m.load('program/MFMC'), 'program.onnx')",
    ),
    Feature("Report", "real steps held", _STEPS, "report command/IWFQI", "m.report('program/IWFQI')"),
    Feature(
        "Compare with one baseline, on short fits",
        "seeds",
        2,
        "compare env=puddle_drift budget.episodes=1 compare.seeds={n} "
        "compare.baselines=[high_only] hydra/launcher=basic learner.iterations=20 q.steps=50",
        None,
    ),
    Feature("Reproduce `synthetic`", "seed", 1, "reproduce synthetic --seeds {n} --jobs 1 --rounds 40", None),
]
