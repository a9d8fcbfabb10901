"""`mftorch export RUN FILE...`: a saved policy as a lookup table or an ONNX file."""

from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

from mftorch.cli.config import Line
from mftorch.errors import InputError


def main(arguments: list[str]) -> None:
    parser = ArgumentParser(
        "mftorch export",
        usage="%(prog)s RUN FILE [FILE ...] [--grid COLUMN=VALUES] [--explore] [name=value ...]",
        description="Write a saved policy as a table (FILE.csv) or as a network (FILE.onnx) that needs no mftorch.",
    )
    parser.add_argument("run", type=Path, help="a run folder or a checkpoint")
    parser.add_argument(
        "--grid",
        action="append",
        default=[],
        metavar="COLUMN=VALUES",
        help="a column's values in the table: one, a list such as 1,2,5, or FIRST:LAST:STEP",
    )
    parser.add_argument("--explore", action="store_true", help="with a controller or limits: an input for noise")
    line, options = Line.of_command(parser, arguments)
    paths = [Path(word) for word in line.overrides if "=" not in word]
    if not paths or any(path.suffix.lower() not in (".csv", ".onnx") for path in paths):
        parser.error("name the files to write; each must end in .csv or .onnx")
    grid = dict(map(_axis, options.grid))

    from mftorch.cli.policy import saved_learner
    from mftorch.experiments.export.lookup import export_table, marked_path
    from mftorch.experiments.export.onnx_export import export_onnx
    from mftorch.experiments.text import counted

    line = replace(line, overrides=[word for word in line.overrides if "=" in word])
    learner = saved_learner(options.run, line, with_task=False)
    for path in paths:
        if path.suffix.lower() == ".csv":
            lacking = export_table(learner, path, grid)
            marks = f", and {marked_path(path)}, which marks {counted(lacking, 'cell')} without evidence"
            print(f"Wrote {path}{marks if learner.domain.guard else ''}")
            continue
        inputs = export_onnx(learner, path, options.explore)
        print(f"Wrote {path}\n  observations  (N, D) float64: {', '.join(learner.task.layout.names[:20])}")
        if "legal" in inputs:
            print(f"  legal         (N, A) bool, your mask for the actions {'; '.join(learner.task.actions.labels)}")
        if (loop := learner.task.loop) is not None:
            notes = {
                "memory": f"(N, {loop.memory_size}) float64: zeros as an episode starts, and then the last next_memory",
                "controller": f"(N, {loop.size}) float64, your controller's action: the file needs it, and corrects it",
                "noise": f"(N, {loop.size}) float64, standard normal numbers to explore by",
            }
            print(*(f"  {name:<14}{text}" for name, text in notes.items() if name in inputs), sep="\n")
        elif "controller" in inputs:
            print("  controller    (N,) float64, your controller's action, which it follows where evidence is lacking")


def _axis(text: str) -> tuple[str, list[float]]:
    name, _, values = text.rpartition("=")
    try:
        if ":" not in values:
            return name, [float(value) for value in values.split(",")]
        first, last, step = map(float, values.split(":"))
        if not 0 <= (count := (last - first) / step) <= 1e6:
            raise ValueError
        return name, [float(f"{first + step * index:.14g}") for index in range(int(count + 1e-9) + 1)]
    except ValueError, ZeroDivisionError:
        raise InputError(f"Cannot read --grid {text}. Write level=5, level=1,2,5 or level=0:100:10.") from None
