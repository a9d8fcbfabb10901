"""`mftorch report FOLDER`."""

from argparse import ArgumentParser
from pathlib import Path


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("mftorch report", description="Write one HTML page for a run, a sweep or a comparison.")
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args(arguments).folder

    from mftorch.experiments.reports.report import report

    page = report(folder)
    print(f"Report: {page}\nIts figures (PNG, PDF) and numbers (CSV) are in {page.with_suffix('')}")
