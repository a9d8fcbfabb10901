"""The learning results of docs/benchmarks.md, as Markdown on the standard output and in FOLDER/table.md.
Its picture is FOLDER/steps.png.

    python -m scripts.learning.benchmark DATA FOLDER [--sections suite harm] [--cases pendulum] [--quick] [--table-only]

Each run is kept in FOLDER, and running this again makes only the missing or failed ones. After a change to the
learners, use a new FOLDER. scripts/learning/plan.py holds the budgets. The peers' results are read from peers.csv,
which scripts/learning/peers_dqn.py and scripts/learning/peers_offline.py write. LunarLander needs the extra `box2d`.
"""

import os
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from dataclasses import replace
from math import inf
from pathlib import Path

import numpy as np

from scripts.learning import plan
from scripts.learning.picture import draw_steps
from scripts.learning.rule import FIRST_SEED
from scripts.learning.runs import Run, Store, perform_all
from scripts.learning.sections import SECTIONS, Results, Row, Section, is_held_out


def arguments() -> Namespace:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder whose nasbench201/ holds the NAS tables")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--cases", nargs="+", help="only the rows whose first cell holds one of these texts")
    parser.add_argument("--seeds", type=int, help="this many for every run")
    parser.add_argument("--first-seed", type=int, help=f"{FIRST_SEED}; below that, held-out tasks are left out")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--cpu-minutes", type=float, default=inf, help="start no run after spending this many")
    parser.add_argument("--quick", action="store_true", help="a subset of about ten minutes, from the seed 0")
    parser.add_argument("--table-only", action="store_true", help="run nothing")
    options = parser.parse_args()
    if options.workers < 1 or (options.seeds is not None and options.seeds < 1):
        parser.error("--workers and --seeds must be at least 1")
    if options.first_seed is None:
        options.first_seed = 0 if options.quick else FIRST_SEED
    if options.quick:
        options.seeds = options.seeds or plan.QUICK_SEEDS
    return options


def chosen(options: Namespace) -> dict[str, Section]:
    def wanted(name: str, row: Row) -> bool:
        lists = [options.cases or [""], plan.QUICK.get(name, [""]) if options.quick else [""]]
        named = all(any(text in row.name for text in texts) for texts in lists)
        return named and (options.first_seed >= FIRST_SEED or not is_held_out(row))

    whole = {name: SECTIONS[name]() for name in options.sections or (plan.QUICK if options.quick else SECTIONS)}
    return {name: replace(one, rows=[row for row in one.rows if wanted(name, row)]) for name, one in whole.items()}


def runs_of(sections: list[Section]) -> list[Run]:
    return list(dict.fromkeys(run for section in sections for row in section.rows for run in row.runs))


def missing(runs: list[Run], results: Results) -> list[tuple[Run, int]]:
    """Ordered so that, wherever the work stops, every run has the same share of its seeds."""
    jobs = [(run, seed) for run in runs for seed in results.seeds(run) if results.store.get(run, seed) is None]
    return sorted(jobs, key=lambda job: (job[1] - results.first_seed) / len(results.seeds(job[0])))


def costs(sections: dict[str, Section], results: Results) -> str:
    """CPU minutes spent, and in all at that rate. A shared run counts for the first section that needs it."""
    seen: set[Run] = set()
    parts = []
    for name, section in sections.items():
        runs = [run for run in runs_of([section]) if run not in seen and results.of(run)]
        seen.update(runs)
        minutes = {run: [outcome.seconds / 60 for outcome in results.of(run)] for run in runs}
        spent = sum(map(sum, minutes.values()))
        left = sum(np.median(held) * (len(results.seeds(run)) - len(held)) for run, held in minutes.items())
        parts += [f"{name} {spent:.1f} of about {spent + left:.0f}"] * bool(runs)
    return f"CPU minutes: {', '.join(parts) or 'none'}"


def main() -> None:
    options = arguments()
    sections = chosen(options)
    if not any(section.rows for section in sections.values()):
        sys.exit("No row matches.")
    runs = runs_of(list(sections.values()))
    options.folder.mkdir(parents=True, exist_ok=True)
    store = Store(options.folder / "runs.jsonl")
    results = Results(store, options.data, options.first_seed, options.seeds)
    if not options.table_only:
        perform_all(missing(runs, results), store, options.data, options.workers, 60 * options.cpu_minutes)

    parts = [f"Brackets are 95% intervals over seeds, which start at {options.first_seed}."]
    parts += filter(None, (section.markdown(results) for section in sections.values()))
    left = missing(runs, results)
    failed = [outcome for run, seed in left if (outcome := store.outcomes.get((run.key, seed)))]
    if left:
        parts.append(f"{len(left):,} of {sum(len(results.seeds(run)) for run in runs):,} runs are missing.")
    if failed:
        parts.append("\n".join(f"- Failed: {one.key}, seed {one.seed}. {one.error}" for one in failed))
    table = "\n\n".join(parts)
    (options.folder / "table.md").write_text(table + "\n")
    print(table)
    if "suite" in sections:
        draw_steps(sections["suite"], results, options.folder / "steps.png")
    print(costs(sections, results), file=sys.stderr)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
