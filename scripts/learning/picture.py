"""The real steps that each method needs at the suite's large gaps."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from scripts.learning.sections import Results, Section, steps_to_bar

_METHODS = {"MFMC": "#0072b2", "IW-FQI": "#009e73", "DQN, pre-trained and fine-tuned": "#e69f00", "DQN": "#777777"}


def draw_steps(suite: Section, results: Results, path: Path) -> None:
    medians: dict[str, dict] = {}
    for run in (row.runs[0] for row in suite.rows if row.runs[0].task.endswith("/large") and results.of(row.runs[0])):
        ours, scratch, fine_tuned = steps_to_bar(run, results)
        found = dict(zip(_METHODS, (None, None, fine_tuned, scratch), strict=True))
        own = {"MFMC" if run.learner == "mfmc" else "IW-FQI": ours}
        medians.setdefault(run.task.split("/")[1], {}).update({k: v for k, v in (found | own).items() if v})
    figure = Figure((8, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for row, methods in enumerate(medians.values()):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95" if row % 2 else "white", zorder=0)
        for place, (name, colour) in enumerate(_METHODS.items()):
            if steps := methods.get(name):
                look = {"marker": "o"} if steps.low == steps.high else {"marker": ">", "markerfacecolor": "white"}
                axes.plot(steps.low, row + 0.2 * place - 0.3, color=colour, markersize=7, clip_on=False, **look)
    axes.set_xscale("symlog", linthresh=10, linscale=0.4)
    axes.set_xticks(ticks := [0, 10, 100, 1000, 10_000], [f"{tick:,}" for tick in ticks])
    axes.set_yticks(range(len(medians)), [name.replace("_", " ").title() for name in medians])
    axes.set(xlim=(-3, 50_000), ylim=(max(len(medians), 1) - 0.5, -0.5), title="With a simulator that is badly wrong")
    axes.set_xlabel("Median real steps to 90% of the way from a random policy to the best known")
    keys = [Line2D([], [], color=colour, marker="o", linestyle="", label=name) for name, colour in _METHODS.items()]
    keys.append(Line2D([], [], color="k", marker=">", markerfacecolor="w", linestyle="", label="Not there yet"))
    figure.legend(handles=keys, loc="outside lower center", ncols=5, frameon=False, columnspacing=1, handletextpad=0)
    figure.savefig(path)
