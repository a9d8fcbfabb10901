"""The file that keeps the peers' results between runs of the benchmark."""

import csv
from pathlib import Path
from typing import NamedTuple

RESULTS = Path(__file__).with_name("peers.csv")


class Result(NamedTuple):
    peer: str  # scratch, pretrained or fine_tuned for DQN; nfq or cql for d3rlpy
    task: str
    gap: str
    seed: int
    steps: int  # environment steps until the bar or the cap; for d3rlpy, the high-fidelity steps in the data
    passed: bool  # whether DQN reached the bar
    score: float  # DQN's return before its first real step, or in the simulator if `pretrained`; d3rlpy's final one
    seconds: float


def read(path: Path = RESULTS) -> list[Result]:
    if not path.exists():
        return []
    with path.open(newline="") as file:
        rows = list(csv.reader(file))[1:]
    return [Result(*row[:3], int(row[3]), int(row[4]), row[5] == "True", *map(float, row[6:])) for row in rows]  # type: ignore[call-arg, arg-type]


def add(result: Result, path: Path = RESULTS) -> None:
    shown = result._replace(score=round(result.score, 3), seconds=round(result.seconds, 1))
    with path.open("a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([shown] if file.tell() else [Result._fields, shown])
    print(*shown, flush=True)
