"""The results of trials, kept in trials.jsonl, so that a change to the search's rules is replayed in seconds.

A search tries only its start times powers of 2, so searches from different starts share their trials. A trial that
is missing is run and added. After a change to how a trial runs or is scored, delete the table.
"""

import contextlib
import functools
import json
from pathlib import Path

from tqdm import tqdm

from lightning_lr.control.auto_peak import AutoPeak
from lightning_lr.trainer.rehearsal.rehearsal import Rehearsal
from lightning_lr.tuning import cost, verdict
from lightning_lr.tuning.evidence import Evidence
from lightning_lr.tuning.interruptions import Interruptions
from lightning_lr.tuning.ladder import Ladder
from lightning_lr.tuning.run_info import run_info
from lightning_lr.tuning.rungs import Limits, Result
from lightning_lr.tuning.scoring import Scoring
from lightning_lr.tuning.trials import Trials

TABLE = Path(__file__).with_name("trials.jsonl")


@functools.cache
def rows():
    lines = TABLE.read_text().splitlines() if TABLE.exists() else []
    return {tuple(key): value for key, value in map(json.loads, lines)}


def looked_up(key, measure):
    if key not in rows():
        rows()[key] = measure()
        with TABLE.open("a") as file:
            file.write(json.dumps([key, rows()[key]], separators=(",", ":")) + "\n")
    return rows()[key]


class Case:
    """One workload and seed. Its model and its data are built only if a trial is missing."""

    def __init__(self, workload, seed):
        self.workload, self.seed = workload, seed

    @functools.cached_property
    def rehearsal(self):
        workload = self.workload
        model = workload.model(self.seed, workload.usual_rates[0])
        return Rehearsal(workload.trainer(workload.rule()), model, *workload.loaders(self.seed), None)

    @functools.cached_property
    def run(self):
        with self.rehearsal:
            return run_info(self.rehearsal)

    def limits(self, allowed):
        key = self.workload.name, self.seed, allowed
        return Limits(*looked_up(key, lambda: cost.limits_for(AutoPeak(cost=allowed).cost, self.run, None)))

    def measured(self, limits, peak, rung):
        scoring = Scoring(None, None, self.run.plateau, self.run.callbacks, print)
        with self.rehearsal, contextlib.closing(tqdm(disable=True)) as bar:
            trials = Trials(self.rehearsal, self.run, limits, scoring, Interruptions(self.rehearsal.trainer), bar)
            result, spent = trials.run(peak, rung, False)
        return [*(float(f"{each:.5g}") for each in result), spent]

    def search(self, start, allowed):
        """Return the conclusion of a search, the steps that it spent, and its evidence."""
        limits = self.limits(allowed)

        def run_trial(peak, rung, _):
            key = self.workload.name, self.seed, rung.steps, rung.val_batches, float(f"{peak:.3g}")
            *result, spent = looked_up(key, lambda: self.measured(limits, peak, rung))
            return Result(*result), spent

        evidence = Evidence(limits, start)
        ladder = Ladder(evidence, run_trial)
        ladder.climb()
        return verdict.conclude(evidence), limits.allowed - ladder.left, evidence
