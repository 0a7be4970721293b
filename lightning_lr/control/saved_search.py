"""The result of a peak search, as plain values for a checkpoint."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from lightning_lr.control.fields import Fields

Verdict = Literal["clear", "flat", "edge", "unstable", "no learning"]


class Trial(NamedTuple):
    """One short run. `score` is None if it blew up, and `steps` then says how far it came."""

    peak: float
    steps: int
    score: float | None


@dataclass
class SavedSearch:
    """Holds what a search found. `PeakSearch` explains the fields, and adds the table and the plot."""

    peak: float
    start: float
    trials: list[Trial]
    cost: int
    run_steps: int | None
    monitor: str
    mode: str
    warnings: list[str]
    verdict: Verdict = field(default="clear", kw_only=True)
    good_range: tuple[float, float] = field(default=(0.0, math.inf), kw_only=True)
    applied: bool = field(default=False, kw_only=True)
    peaks: dict[str, float] = field(default_factory=dict, kw_only=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"peaks": {}} | state)


def encode(search: SavedSearch) -> dict[str, Any]:
    plain = {name: value for name, value in asdict(search).items() if not name.startswith("_")}
    plain["peaks"] = [list(pair) for pair in search.peaks.items()]
    return plain | {"trials": [list(trial) for trial in search.trials], "good_range": list(search.good_range)}


def decode(saved: Fields) -> SavedSearch:
    trials = [
        Trial(each.number(0), each.count(1), None if each.raw(2) is None else each.number(2, -math.inf))
        for each in saved.sections("trials")
    ]
    return SavedSearch(
        saved.number("peak"),
        saved.number("start"),
        trials,
        saved.count("cost"),
        saved.count("run_steps") if saved.is_set("run_steps") else None,
        saved.of_type("monitor", str),
        saved.of_type("mode", str),
        list(map(str, saved.items("warnings"))),
        verdict=saved.one_of("verdict", get_args(Verdict)),
        good_range=(saved.section("good_range").number(0), saved.section("good_range").number(1)),
        applied=saved.of_type("applied", bool),
        peaks={each.of_type(0, str): each.positive(1) for each in saved.optional("peaks", saved.sections) or ()},
    )
