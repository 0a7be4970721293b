"""Tracks where Lightning's loop stands. It needs no Trainer, since each hook brings the figures that it needs."""

from enum import Enum, auto
from typing import NamedTuple, Protocol

from lightning_lr.control.fields import Fields
from lightning_lr.control.progress import Progress


class Phase(Enum):
    BEFORE_EPOCH = auto()  # Also where every fit starts.
    IN_BATCH = auto()
    AFTER_BATCH = auto()  # A validation may be due.
    AFTER_VALIDATION = auto()
    AFTER_EPOCH = auto()  # The module's and the checkpoint's `on_train_epoch_end` come after ours.


class EpochEnd(Enum):
    LAST_BATCH = auto()  # Or the loader ran dry.
    CUT_SHORT = auto()  # A hook returned -1.
    ABANDONED = auto()  # A stopped run left it, and has gone on with the next.


class Position(NamedTuple):
    """Says where the loop stands. It is replaced whole, so that a signal handler never sees half a batch counted."""

    progress: Progress
    batches: int = 0
    epoch_batches: int = 0
    validated_at: int | None = None  # The count of batches at the latest validation.
    processed: int = 0  # Lightning's count of batches, which includes those that a hook skipped.

    def next_epoch(self) -> "Position":
        step = self.progress.step
        return self._replace(progress=Progress(step, self.progress.epoch + 1, step), epoch_batches=0)


class SavedPosition(NamedTuple):
    """Says where the loop stood at a checkpoint. The fields are the saved keys."""

    batches: int
    epoch_batches: int = 0
    validated_at: int | None = None
    ahead_at: int | None = None  # Set if it was saved between an update and our hook: the batches of that epoch.

    @classmethod
    def load(cls, loop: Fields) -> "SavedPosition":
        return cls(
            loop.count("batches"),
            loop.count("epoch_batches"),
            loop.optional("validated_at", loop.count),
            loop.optional("ahead_at", loop.count),
        )

    @property
    def has_unseen_epoch_end(self) -> bool:
        """Whether an epoch had only just ended, and had not been compared with the plan yet."""
        return self.ahead_at is not None and not self.epoch_batches


class Listener(Protocol):
    def on_first_batch(self) -> None: ...
    def on_batch_start(self, after_other_hooks: bool) -> None: ...
    def on_progress(self, before: Position, epoch_end: EpochEnd | None) -> None: ...
    def on_validation(self) -> None: ...
    def on_epoch_hooks(self) -> None: ...


class LoopTracker:
    """Turns hooks into events, each exactly once, however many callbacks forward them or a resume repeats them."""

    def __init__(self, listener: Listener, position: Position, counts_batches: bool = False) -> None:
        self._listener = listener
        self._counts_batches = counts_batches
        self.position = position
        self.phase = Phase.BEFORE_EPOCH
        self.has_seen_a_batch = False

    def epoch_start(self) -> None:
        self.phase = Phase.BEFORE_EPOCH

    def batch_start(self, opens_epoch: bool) -> None:
        if self.phase is Phase.IN_BATCH:
            return
        after_other_hooks = self.phase is not Phase.AFTER_BATCH
        if opens_epoch and self.position.epoch_batches:
            self._move_to(self.position.next_epoch(), EpochEnd.ABANDONED)
        if not self.has_seen_a_batch:
            self.has_seen_a_batch = True
            self._listener.on_first_batch()
        self.phase = Phase.IN_BATCH
        self._listener.on_batch_start(after_other_hooks)

    def position_after(self, processed: int, global_step: int, is_last_batch: bool) -> Position:
        """Return the position by Lightning's figures, which are a batch ahead between an update and `batch_end`."""
        progress, batches, epoch_batches, validated_at, counted = self.position
        if processed == counted:
            return self.position
        moved = Progress(batches + 1 if self._counts_batches else global_step, progress.epoch, progress.epoch_start)
        position = Position(moved, batches + 1, epoch_batches + 1, validated_at, processed)
        return position.next_epoch() if is_last_batch else position

    def batch_end(self, processed: int, global_step: int, is_last_batch: bool) -> None:
        if processed != self.position.processed:
            self.phase = Phase.AFTER_BATCH
            position = self.position_after(processed, global_step, is_last_batch)
            self._move_to(position, EpochEnd.LAST_BATCH if is_last_batch else None)

    def validation_end(self) -> None:
        self.phase = Phase.AFTER_VALIDATION
        if self.position.validated_at != self.position.batches:  # Some resumes run the last one again.
            self.position = self.position._replace(validated_at=self.position.batches)
            self._listener.on_validation()

    def epoch_end(self, processed: int, stopped: bool) -> None:
        """End the epoch, unless its last batch has done so. It has not if a hook returned -1, or the loader ran dry."""
        if self.phase is Phase.AFTER_EPOCH:
            return
        ran_dry = self.position.epoch_batches and self.has_seen_a_batch and not stopped
        if self.phase is Phase.IN_BATCH or ran_dry:
            how = EpochEnd.CUT_SHORT if self.phase is Phase.IN_BATCH else EpochEnd.LAST_BATCH
            self._move_to(self.position.next_epoch()._replace(processed=processed), how)
        self.phase = Phase.AFTER_EPOCH
        self._listener.on_epoch_hooks()

    def _move_to(self, position: Position, epoch_end: EpochEnd | None) -> None:
        before = self.position
        self.position = position
        self._listener.on_progress(before, epoch_end)
