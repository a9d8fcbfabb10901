"""The learning benchmark's tables. Each row names the runs that it needs, and turns their outcomes into cells."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

from mftorch.estimators.intervals import Interval
from scripts.learning import peers_results, plan, rule
from scripts.learning.plan import LABELS, Paper
from scripts.learning.runs import WITHOUT_CHEAP_DATA, Outcome, Run, Store, make_task
from scripts.learning.summaries import Bounds, BySeed, difference, mean, median, median_steps, number, shown

_RANDOM_EPISODES = 500
_VARIANCE_RATIO = "control_variate/variance_ratio"


@dataclass
class Results:
    store: Store
    data: Path
    first_seed: int
    seed_count: int | None  # None leaves each run the plan's number

    def seeds(self, run: Run) -> range:
        usual = plan.PAPER_SEEDS if run in map(paper_run, plan.PAPERS) else plan.SEEDS
        usual = plan.LAKE_SEEDS if "frozen_lake" in run.task and not run.until_bar else usual
        return range(self.first_seed, self.first_seed + (self.seed_count or usual))

    def of(self, run: Run) -> list[Outcome]:
        return [outcome for seed in self.seeds(run) if (outcome := self.store.get(run, seed))]

    def scores(self, run: Run, at: int | str | None = None) -> BySeed:
        """By default, at the run's whole budget."""
        name = str(run.budgets[-1] if at is None else at)
        return {outcome.seed: outcome.scores[name] for outcome in self.of(run) if name in outcome.scores}

    def set_aside(self, run: Run) -> str:
        outcomes = self.of(run)
        return f"{sum(bool(outcome.set_aside) for outcome in outcomes)} of {len(outcomes)}"

    def variance_ratio(self, run: Run) -> str:
        ratios = {one.seed: one.metrics[_VARIANCE_RATIO] for one in self.of(run) if _VARIANCE_RATIO in one.metrics}
        return shown(mean(ratios)) if ratios else ""


@dataclass
class Row:
    name: str
    runs: list[Run]  # the row is shown once the first has an outcome
    cells: Callable[[Results], list[str]]


@dataclass
class Section:
    title: str
    text: str
    columns: list[str]
    rows: list[Row]
    summary: Callable[[Results, list[Row]], list[list[str]]] = field(default=lambda results, rows: [])

    def markdown(self, results: Results) -> str:
        rows = [row for row in self.rows if not row.runs or results.of(row.runs[0])]
        lines = [[row.name, *row.cells(results)] for row in rows] + self.summary(results, rows)
        table = [f"| {' | '.join(line)} |" for line in (self.columns, ["---"] * len(self.columns), *lines)]
        return "\n".join([f"### {self.title}", "", self.text, "", *table]) if lines else ""


def paper_run(paper: Paper) -> Run:
    """Rows of one task and learner share a run."""
    budgets = sorted(row.episodes for row in plan.PAPERS if (row.task, row.learner) == (paper.task, paper.learner))
    return Run(paper.task, paper.learner, tuple(budgets))


def _paper(learner: str, task: str, episodes: int) -> Paper:
    return next(row for row in plan.PAPERS if (row.learner, row.task, row.episodes) == (learner, task, episodes))


def _suite_run(name: str, gap: str, learner: str, steps: int) -> Run:
    return Run(f"suite/{name}/{gap}", learner, (steps,), "steps")


def _alone(run: Run) -> Run:
    """The same learner without cheap data. Tasks that differ in their cheap data alone share this run."""
    match run.task.split("/"):
        case ["suite", name, _]:
            task = f"suite/{name}/perfect"
        case ["synthetic", _]:
            task = "synthetic/0"
        case _:
            task = run.task
    return replace(run, task=task, learner=WITHOUT_CHEAP_DATA[run.learner])


@cache
def _range(task: str, data: Path) -> float:
    """From the random policy's return to the best known one."""
    if task.startswith("suite/"):
        low, high = rule.span(task.split("/")[1])
        return high - low
    made = make_task(task, 0, data)
    count, rng = len(made.actions), np.random.default_rng(0)
    assert made.high is not None
    played = made.high.episodes(lambda states: np.full((len(states), count), 1 / count), _RANDOM_EPISODES, rng, True)
    optimum = next(row.optimum for row in plan.PAPERS if row.task.split("/")[0] == task.split("/")[0])
    return optimum - float(made.scores(played).mean())


def _worst(scores: BySeed) -> str:
    return number(min(scores.values())) if scores else ""


def _within_margin(first: BySeed, second: BySeed, run: Run, results: Results) -> list[str]:
    """Both means, their paired difference as a share of the range, and whether its lower bound clears the margin."""
    change = difference(first, second, _range(run.task, results.data))
    verdict = "" if change is None or not np.isfinite(change.low) else _yes(change.low > plan.MARGIN)
    return [shown(mean(first)), _worst(first), shown(mean(second)), shown(change, percent=True), verdict]


def _margin_columns(first: str, second: str) -> list[str]:
    return [first, "Worst seed", second, "Difference", f"Bound above {plan.MARGIN:.0%}"]


def _yes(met: bool) -> str:
    return "yes" if met else "**no**"


def papers() -> Section:
    def row(paper: Paper) -> Row:
        run = paper_run(paper)

        def cells(results: Results) -> list[str]:
            scores, alone = (results.scores(one, paper.episodes) for one in (run, _alone(run)))
            ours = [shown(mean(scores)), _worst(scores), str(len(scores))]
            return [*ours, shown(mean(alone)), paper.published, f"{paper.optimum:g}"]

        return Row(f"{LABELS[paper.learner]}, {paper.name}", [run, _alone(run)], cells)

    columns = ["Task", "Return", "Worst seed", "Seeds", "Real data alone", "Published", "Optimum"]
    text = (
        "Real data alone is FQI or MC with the same number of episodes, on ten seeds. Each seed of the synthetic task "
        "has an MDP of its own, whose optimum may exceed the one listed."
    )
    return Section("The papers' tasks", text, columns, [row(paper) for paper in plan.PAPERS])


def offline() -> Section:
    def row(paper: Paper) -> Row:
        def cells(results: Results) -> list[str]:
            held = [one for one in peers_results.read() if one.task == paper.task]
            peers = [{one.seed: one.score for one in held if one.peer == peer} for peer in ("nfq", "cql")]
            ours = results.scores(paper_run(paper), paper.episodes)
            return [*(shown(mean(scores)) for scores in (ours, *peers)), str(min(map(len, peers)))]

        return Row(paper.name, [paper_run(paper)], cells)

    text = "d3rlpy trains on the generated sources, pooled with the same number of real episodes of uniform actions."
    rows = [row(_paper("iwfqi", *case)) for case in plan.OFFLINE.items()]
    return Section("Against d3rlpy", text, ["Task", "IW-FQI", "NFQ", "DiscreteCQL", "d3rlpy's seeds"], rows)


def steps_to_bar(run: Run, results: Results) -> list[Bounds | None]:
    """The median steps to the bar of the learner, of DQN from scratch, and of the fine-tuned DQN."""
    _, name, gap = run.task.split("/")
    held = peers_results.read()
    peers = [[one for one in held if one[:3] == key] for key in (("scratch", name, ""), ("fine_tuned", name, gap))]
    ours = median_steps((outcome.curve[-1][0], outcome.passed) for outcome in results.of(run))
    return [ours, *(median_steps((one.steps, one.passed) for one in runs) for runs in peers)]


def _ratios(run: Run, results: Results) -> list[Bounds | None]:
    ours, *peers = steps_to_bar(run, results)
    return [ours / theirs if ours and theirs else None for theirs in peers]


def _bounds(value: Bounds | None, form: str) -> str:
    return "not run" if value is None else format(value, form)


def _median_ratios(results: Results, rows: list[Row]) -> list[list[str]]:
    lines = []
    for learner, held_out in product(LABELS, (False, True)):
        runs = [row.runs[0] for row in rows if row.runs[0].learner == learner and (is_held_out(row) or not held_out)]
        if not runs:
            continue
        ratios = zip(*(_ratios(run, results) for run in runs), strict=True)
        cells = [f"**{_bounds(median(filter(None, column)), '.3f')}**" for column in ratios]
        lines.append([f"**{LABELS[learner]}, median of {len(runs)}{' held out' * held_out}**", *[""] * 5, *cells])
    return lines


def is_held_out(row: Row) -> bool:
    return any(run.task.startswith(f"suite/{name}/") for run in row.runs for name in rule.HELD_OUT)


def pairs() -> Section:
    def row(name: str) -> Row:
        def cells(results: Results) -> list[str]:
            held, shown_cells = peers_results.read(), [*map(number, (*rule.span(name), rule.bar(name)))]
            for gap in ("mild", "large"):
                for peer in ("pretrained", "fine_tuned"):
                    scores = [one.score for one in held if one[:3] == (peer, name, gap)]
                    shown_cells.append(number(sum(scores) / len(scores)) if scores else "not run")
            return shown_cells

        return Row(name, [], cells)

    text = (
        "The best known return is exact in FrozenLake and Taxi, and elsewhere the best that RL Baselines3 Zoo reports "
        "for any algorithm. The last columns score a DQN trained in each simulator, there and in the real environment."
    )
    columns = ["Task", "Random", "Best known", "Bar", "Mild: simulator", "real", "Large: simulator", "real"]
    return Section("The Gymnasium suite", text, columns, [row(name) for name in plan.SUITE_CAPS])


def suite() -> Section:
    def row(learner: str, name: str, gap: str) -> Row:
        run = replace(_suite_run(name, gap, learner, plan.SUITE_CAPS[name]), until_bar=True)

        def cells(results: Results) -> list[str]:
            outcomes, (ours, *peers) = results.of(run), steps_to_bar(run, results)
            last = min(rule.share(name, outcome.curve[-1][1]) for outcome in outcomes)
            passed = f"{sum(outcome.passed for outcome in outcomes)} of {len(outcomes)}"
            steps = [_bounds(ours, ",.0f"), passed, f"{last:.0%}", *(_bounds(peer, ",.0f") for peer in peers)]
            return [*steps, *(_bounds(ratio, ".3f") for ratio in _ratios(run, results))]

        return Row(f"{LABELS[learner]}, {name}, {gap}{' (held out)' * (name in rule.HELD_OUT)}", [run], cells)

    text = (
        f"Median real steps until the greedy policy first gets {rule.SHARE:.0%} of the way from a random policy's "
        "return to the best known one. Runs that hit their cap give bounds. Where both need no step, the ratio is 1. "
        "The worst seed is the share of that way at which it stopped. Held-out tasks had no part in tuning. "
        "DQN has ten seeds, or fewer once six have hit the cap, since the rest could not change the median."
    )
    columns = ["Pair", "Steps", "Seeds that got there", "Worst seed", "DQN", "Fine-tuned DQN"]
    cases = product(LABELS, plan.SUITE_CAPS, ("mild", "large"))
    rows = [row(*case) for case in cases if case[:2] != ("mfmc", "lunar_lander")]
    columns += ["Ratio to DQN", "Ratio to fine-tuned"]
    return Section("Against Stable-Baselines3", text, columns, rows, _median_ratios)


def _paired_row(name: str, run: Run, reference: Run) -> Row:
    def cells(results: Results) -> list[str]:
        return [*_within_margin(results.scores(run), results.scores(reference), run, results), results.set_aside(run)]

    return Row(f"{LABELS[run.learner]}, {name}, {run.budgets[-1]:,} steps", [run, reference], cells)


def harm() -> Section:
    rows = []
    for learner, (name, steps), gap in product(LABELS, plan.HARM_STEPS.items(), ("misleading", "noise")):
        run = _suite_run(name, gap, learner, steps)
        rows.append(_paired_row(f"{name}, {gap}", run, _alone(run)))
    text = "Differences are paired by seed, as a share of the range from a random policy's return to the best known."
    columns = ["Pair", *_margin_columns("With the cheap data", "Without"), "Runs that set it aside"]
    return Section("Bad cheap data", text, columns, rows)


def perfect() -> Section:
    rows = []
    for learner, (name, steps) in product(LABELS, plan.PERFECT_STEPS.items()):
        run = _suite_run(name, "perfect", learner, steps)
        alone = replace(run, learner="cheap_only", budgets=(0,), settings=(("simulator", learner == "mfmc"),))
        rows.append(_paired_row(name, run, alone))
    columns = ["Pair", *_margin_columns("With real data", "Simulator alone"), "Runs that set it aside"]
    return Section(
        "A perfect simulator",
        "The simulator is the real environment. Alone, it gets a plain cautious fit.",
        columns,
        rows,
    )


def mixed() -> Section:
    good = str(plan.MIXED.index("mild") + 1)

    def row(learner: str, name: str, steps: int) -> Row:
        run, alone = (_suite_run(name, gaps, learner, steps) for gaps in ("+".join(plan.MIXED), "mild"))

        def cells(results: Results) -> list[str]:
            lists = [[dropped.endswith(good) for dropped in outcome.set_aside] for outcome in results.of(run)]
            kept = f"{sum(not any(dropped) for dropped in lists)} of {len(lists)}"
            bad = f"{np.mean([dropped.count(False) for dropped in lists]):.1f} of {len(plan.MIXED) - 1}"
            return [*_within_margin(results.scores(run), results.scores(alone), run, results), kept, bad]

        return Row(f"{LABELS[learner]}, {name}, {steps:,} steps", [run, alone], cells)

    columns = ["Task", *_margin_columns("All of them", "The good one"), "Runs that kept it", "Bad ones set aside"]
    rows = [row(learner, *case) for learner, case in product(LABELS, plan.MIXED_STEPS.items())]
    return Section("One good source among bad ones", f"The sources are {', '.join(plan.MIXED)}.", columns, rows)


def collapse() -> Section:
    def row(name: str, run: Run) -> Row:
        def cells(results: Results) -> list[str]:
            return _within_margin(results.scores(run), results.scores(run, "earlier"), run, results)

        return Row(name, [run], cells)

    longest = [paper for paper in plan.PAPERS if paper.episodes == paper_run(paper).budgets[-1]]
    rows = [row(f"{LABELS[paper.learner]}, {paper.name}", paper_run(paper)) for paper in longest]
    rows += [row(other.name, other.runs[0]) for other in harm().rows]
    rows += [row(other.name.replace(", ", ", perfect ", 1), other.runs[0]) for other in perfect().rows]
    text = "Each run's final policy against its policy after the first round that had spent a third of the budget."
    return Section("More real data", text, ["Run", *_margin_columns("Final", "Earlier")], rows)


def _effect(change: Interval | None) -> str:
    if change is None:
        return ""
    return "**worse**" if change.high < 0 else "**better**" if change.low > 0 else "none shown"


def ablations() -> Section:
    def row(learner: str, task: str, budget: int, label: str, settings: dict[str, bool]) -> Row:
        full = Run(task, learner, (budget,), "steps")
        name = f"{task.split('/')[1] if '/' in task else ''}, {'one good source of six' if '+' in task else 'mild'}"
        name += f", {budget} steps"
        if not task.startswith("suite/"):
            full, name = paper_run(paper := _paper(learner, task, budget)), paper.name
        run = replace(full, budgets=(budget,), settings=tuple(settings.items()))

        def cells(results: Results) -> list[str]:
            scores, reference = results.scores(run), results.scores(full, budget)
            change = difference(scores, reference)
            paired = {seed: value for seed, value in reference.items() if seed in scores}
            returns = [shown(mean(scores)), shown(mean(paired)), shown(change), _effect(change)]
            return [*returns, results.variance_ratio(run), results.variance_ratio(full)]

        return Row(f"{LABELS[learner]}, {name}: {label}", [run, full], cells)

    def rows() -> Iterator[Row]:
        for learner, cases in plan.ABLATION_TASKS.items():
            for case, ablation in product(cases, plan.ABLATIONS[learner].items()):
                yield row(learner, *case, *ablation)

    text = "Paired by seed. The variance ratio is that of the corrected returns over the plain ones, in the last round."
    columns = ["Ablation", "Return", "Defaults", "Difference", "Effect", "Variance ratio", "With the defaults"]
    return Section("Ablations", text, columns, list(rows()))


def several() -> Section:
    def row(task: str, singles: list[str], budget: int, unit: str) -> Row:
        run, *alone = (Run(name, "mfmc", (budget,), unit) for name in (task, *singles))

        def cells(results: Results) -> list[str]:
            scores = results.scores(run)

            def lead(other: Run) -> float:
                change = difference(scores, results.scores(other))
                return np.inf if change is None else change.estimate

            best = min(alone, key=lead)
            paired = {seed: value for seed, value in results.scores(best).items() if seed in scores}
            return [*_within_margin(scores, paired, run, results), *map(results.variance_ratio, (run, best))]

        return Row(f"MFMC, {task.removeprefix('suite/').replace('/', ', ')}, {budget} {unit}", [run, *alone], cells)

    columns = ["Simulators", *_margin_columns("All of them", "The best alone"), "Variance ratio", "With the best"]
    text = "The best simulator is the one whose own runs scored highest."
    return Section("Several simulators", text, columns, [row(*case) for case in plan.SEVERAL])


SECTIONS = {
    make.__name__: make for make in (papers, offline, pairs, suite, harm, mixed, perfect, collapse, ablations, several)
}
