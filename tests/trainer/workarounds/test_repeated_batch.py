from types import SimpleNamespace

import pytest
from lightning.pytorch.loops.progress import _BatchProgress, _Progress

from lightning_lr import ScheduleCallback
from lightning_lr.trainer.workarounds import repeated_batch
from tests.harness import LIGHTNING, checkpoint_at, fit


@pytest.mark.parametrize("step", [2, 4])
def test_the_fault_on_stock_lightning_and_its_repair(step):
    path = checkpoint_at(step, ScheduleCallback(), max_epochs=2, val=None)
    assert fit(max_epochs=2, val=None, ckpt=path).global_step == (9 if LIGHTNING.release < (2, 5) else 8)
    assert fit(ScheduleCallback(), max_epochs=2, val=None, ckpt=path).global_step == 8


@pytest.mark.parametrize("last", [False, True])
def test_on_a_loop_as_lightning_2_4_restores_it(last):
    """So that the repair is tested under a newer Lightning too."""
    batches, epochs = _BatchProgress(is_last_batch=last), _Progress()
    for tracker in (batches.total, batches.current):
        tracker.load_state_dict({"ready": 4, "started": 4, "processed": 4, "completed": 3})
    loop = SimpleNamespace(batch_progress=batches, _batches_that_stepped=3, _should_accumulate=bool, restarting=True)
    repeated_batch.count_it(SimpleNamespace(fit_loop=SimpleNamespace(epoch_loop=loop, epoch_progress=epochs)))
    assert (batches.current.completed, loop._batches_that_stepped) == (4, 4)
    assert (epochs.current.completed, loop.restarting) == (last, not last)
