"""Sequences of hooks as Lightning calls them, with no Trainer."""

import pytest

from lightning_lr.control.progress import Progress
from lightning_lr.trainer.fit.tracker import LoopTracker, Phase, Position


class Loop:
    """Calls each hook once for each of `callbacks`, and notes the events."""

    def __init__(self, callbacks=1, position=None, **options):
        self.tracker = LoopTracker(self, position or Position(Progress()), **options)
        self.callbacks, self.processed, self.events = range(callbacks), self.tracker.position.processed, []

    def on_first_batch(self):
        self.events.append("first")

    def on_batch_start(self, after_other_hooks):
        self.events.append("sync" if after_other_hooks else "batch")

    def on_progress(self, before, epoch_end):
        progress = self.tracker.position.progress
        self.events.append((progress.step, progress.epoch))

    def on_validation(self):
        self.events.append("validation")

    def on_epoch_hooks(self):
        self.events.append("hooks")

    def call(self, hook, *arguments):
        for _ in self.callbacks:
            getattr(self.tracker, hook)(*arguments)

    def batch(self, step, first=False, last=False):
        self.call("batch_start", first)
        self.processed += 1
        self.call("batch_end", self.processed, step, last)

    def end_epoch(self, stopped=False):
        self.call("epoch_end", self.processed, stopped)
        self.call("epoch_start")


@pytest.fixture(params=[1, 3], ids=["one callback", "three callbacks"])
def loop(request):
    return Loop(request.param)


def test_two_epochs(loop):
    loop.batch(1, first=True)
    loop.batch(2, last=True)
    loop.call("validation_end")
    loop.end_epoch()
    loop.batch(3, first=True)
    assert loop.events == ["first", "sync", (1, 0), "batch", (2, 1), "validation", "hooks", "sync", (3, 1)]
    assert loop.tracker.position == Position(Progress(3, 1, 2), batches=3, epoch_batches=1, validated_at=2, processed=3)


def test_accumulation_and_two_validations_at_one_step(loop):
    for step in (0, 0, 1):
        loop.batch(step)
        loop.call("validation_end")
    assert loop.events.count("validation") == 3
    assert loop.tracker.position.progress.step == 1


def test_manual_optimization_may_count_batches():
    loop = Loop(counts_batches=True)
    loop.batch(2)
    loop.batch(4)
    assert loop.tracker.position.progress.step == 2


def test_a_hook_returns_minus_one(loop):
    loop.batch(1, first=True)
    loop.call("batch_start", False)
    loop.processed += 1
    loop.end_epoch()
    loop.batch(2, first=True)
    assert loop.events[3:] == ["batch", (1, 1), "hooks", "sync", (2, 1)]
    assert loop.tracker.position.batches == 2


def test_a_loader_runs_dry_before_its_length(loop):
    loop.batch(1, first=True)
    loop.end_epoch()
    assert loop.events[3:] == [(1, 1), "hooks"]


def test_a_batch_of_none_has_an_end_and_no_start(loop):
    loop.batch(1, first=True)
    loop.call("batch_end", 2, 1, True)
    assert loop.events[3:] == [(1, 1)]


@pytest.mark.parametrize(("opens_epoch", "epoch"), [(False, 0), (True, 1)])
def test_a_stopped_epoch_ends_only_if_the_run_goes_on_with_another(loop, opens_epoch, epoch):
    loop.batch(1, first=True)
    loop.end_epoch(stopped=True)
    assert loop.tracker.position.progress.epoch == 0
    loop.batch(2, first=opens_epoch)
    assert loop.tracker.position.progress == Progress(2, epoch, epoch)


def test_a_resume_repeats_the_validation_and_the_epochs_end():
    loop = Loop(position=Position(Progress(4, 1, 4), batches=4, validated_at=4, processed=4))
    loop.call("validation_end")
    loop.end_epoch()
    loop.batch(5, first=True)
    assert loop.events == ["hooks", "first", "sync", (5, 1)]


def test_a_look_between_the_update_and_the_hook_changes_nothing(loop):
    loop.call("batch_start", True)
    assert loop.tracker.position_after(0, 0, True).progress == Progress()
    assert loop.tracker.position_after(1, 1, True).progress == Progress(1, 1, 1)
    assert (loop.tracker.phase, loop.tracker.position) == (Phase.IN_BATCH, Position(Progress()))
    loop.call("batch_end", 1, 1, True)
    assert loop.tracker.position_after(1, 1, True).progress == Progress(1, 1, 1)
