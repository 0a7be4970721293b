import pytest

from lightning_lr import Constant, ScheduleCallback
from tests.harness import Toy, fit


class WarmsUpByHand(Toy):
    def __init__(self, offset, before_the_update):
        super().__init__()
        self.offset, self.before_the_update = offset, before_the_update

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        share = min((self.global_step + self.offset) / 500, 1)
        if self.before_the_update:
            optimizer.param_groups[0]["lr"] = share
        optimizer.step(closure=closure)
        if not self.before_the_update:
            optimizer.param_groups[0]["lr"] = share


@pytest.mark.parametrize("schedule", [Constant(), Constant(warmup=10)])
@pytest.mark.parametrize("before_the_update", [False, True])
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_warmup_by_hand_is_refused_as_soon_as_it_shows(offset, before_the_update, schedule, accumulation):
    model = WarmsUpByHand(offset, before_the_update)
    with pytest.raises(ValueError, match="Other code wrote the lr.*warmup="):
        fit(ScheduleCallback(schedule), model=model, max_steps=20, accumulate_grad_batches=accumulation)
    assert model.global_step <= 3
