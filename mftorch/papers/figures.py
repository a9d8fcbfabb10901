"""The papers' figures: each is a grid of command-line overrides. This module imports nothing heavy."""

from dataclasses import dataclass

from mftorch.papers.published import IWFQI, MFMCRL, Point


@dataclass(frozen=True)
class Curve:
    name: str
    label: str
    overrides: tuple[str, ...]
    published: dict[int, Point]


@dataclass(frozen=True)
class PaperFigure:
    title: str
    cost: str  # in CPU time, for the whole grid
    seeds: int
    score: str  # what the vertical axis shows
    panels: dict[str, list[Curve]]  # a curve may be in several
    window: int = 0  # a published point is the mean over this many episodes either side
    note: str = ""
    data: str = ""  # what --data supplies

    @property
    def curves(self) -> dict[str, Curve]:
        return {curve.name: curve for panel in self.panels.values() for curve in panel}


def _synthetic(name: str, size: str, cost: str) -> PaperFigure:
    preset, published = f"experiment=mfmcrl_{name}", MFMCRL[name]

    def curve(snr: int, m: int) -> Curve:
        key = f"{'minus' if snr < 0 else 'plus'}{abs(snr)}_m{m}"
        overrides = (preset, f"env.snr_db={snr}", f"learner.low_returns={m}")
        return Curve(key, f"MFMCRL, {snr:+d} dB, m = {m}", overrides, published[key])

    mcrl = Curve("mcrl", "MCRL", (preset, "learner=mcrl"), published["mcrl"])
    panels = {
        "Simulator returns a pair": [mcrl, *(curve(-3, m) for m in (1, 5, 10))],
        "Signal-to-noise ratio": [mcrl, *(curve(snr, 10) for snr in (-10, -6, -3, 3))],
    }
    return PaperFigure(f"MFMCRL on synthetic MDPs, {size}", cost, 36, "mean reward a step", panels, 100)


def _nas(name: str, dataset: str, note: str = "") -> PaperFigure:
    preset = ("experiment=mfmcrl_nas", f"env.dataset={dataset}")
    methods = {
        "mcrl": ("MCRL", "learner=mcrl"),
        "case_i": ("MFMCRL, case (i)", "env.case=i"),
        "case_ii": ("MFMCRL, case (ii)", "env.case=ii"),
    }
    curves = [Curve(key, label, (*preset, change), MFMCRL[name][key]) for key, (label, change) in methods.items()]
    title = f"MFMCRL on NAS-Bench-201, {dataset}"
    return PaperFigure(title, "1 min", 36, "mean accuracy, %", {"": curves}, 100, note, "The table of accuracies")


def _iwfqi(name: str, problem: str, cost: str, note: str = "") -> PaperFigure:
    methods = {
        "fqi": ("FQI", "paper_fqi"),
        "rbt": ("RBT", "rbt"),
        "sdt": ("SDT", "sdt"),
        "iwfqi": ("IWFQI", "paper_iwfqi"),
        "iwfqi_ideal": ("IWFQI, ideal weights", "paper_iwfqi_ideal"),
    }
    curves = [
        Curve(key, methods[key][0], (f"experiment=iwfqi_{name}", f"learner={methods[key][1]}"), points)
        for key, points in IWFQI[name].items()
    ]
    data = "" if name == "dam_long" else "The authors' source samples, in place of our own rollouts"
    return PaperFigure(f"IWFQI on {problem}", cost, 20, "discounted return", {"": curves}, 0, note, data)


FIGURES = {
    "synthetic": _synthetic("synthetic", "200 states and 8 actions", "1 min"),
    "synthetic_large": _synthetic("synthetic_large", "1,000 states and 12 actions", "8 min"),
    "nas_imagenet": _nas("nas_imagenet", "ImageNet16-120"),
    "nas_cifar100": _nas("nas_cifar100", "cifar100"),
    "nas_cifar10": _nas(
        "nas_cifar10", "cifar10", "The paper used cifar10-valid, about 4 points lower: compare only the order."
    ),
    "puddle": _iwfqi("puddle", "the puddle world", "1 h"),
    "puddle_shared": _iwfqi("puddle_shared", "the puddle world with shared dynamics", "1 h"),
    "acrobot": _iwfqi("acrobot", "the acrobot", "15 h"),
    "acrobot_rotate": _iwfqi("acrobot_rotate", "the acrobot, with the rotating source alone", "10 h"),
    "dam": _iwfqi("dam", "the dam", "35 h"),
    "dam_long": _iwfqi("dam_long", "the dam: 500 years without transfer", "80 h"),
}
