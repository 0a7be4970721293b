"""These need a CUDA device. docs/devices.md says which have been run."""

import contextlib
import math

import pytest
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from lightning_lr import AutoPeak, DivergenceRecovery, Linear, Plateau, ScheduleCallback, ScheduledLR, param_groups
from tests.harness import Toy, close, every_step, fit, on, within
from tests.programs.two_ranks_sharding import FITS, Sharded
from tests.trainer.recovery.runs import Network, spoil

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu")]

GPU = {"accelerator": "cuda", "devices": 1}


@pytest.fixture(autouse=True)
def _no_process_group_left_behind():
    """torchmetrics would take a later test for one rank of many."""
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


FALL = [1 - t / 8 for t in range(8)]


class OnDevice(Toy):
    def __init__(self, tensor_rate=False, **settings):
        super().__init__()
        self.float()
        self.tensor_rate, self.settings = tensor_rate, settings

    def configure_optimizers(self):
        rate = torch.tensor(1.0, device=self.device) if self.tensor_rate else 1.0
        groups = [{"params": [weight]} for weight in self.weights] if self.tensor_rate else self.parameters()
        return torch.optim.Adam(groups, lr=rate, **self.settings)


@contextlib.contextmanager
def no_synchronising(trainer):
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_hooks_never_synchronise():
    callback = within(no_synchronising, ScheduleCallback(Linear(), plateau=Plateau()))
    model = OnDevice(tensor_rate=True, fused=True)
    fit(callback, model=model, max_steps=8, logger=True, log_every_n_steps=1, **GPU)
    assert model.weights[2][0].item() == pytest.approx(-sum(FALL), rel=1e-4)


def test_a_captured_step_replays_with_the_scheduled_rate():
    weight = torch.nn.Parameter(torch.zeros(1, device="cuda"))
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.Adam([weight], lr=torch.tensor(1.0, device="cuda"), capturable=True)
    scheduler = ScheduledLR(optimizer, Linear(), total_steps=8)
    with torch.cuda.stream(torch.cuda.Stream()):
        optimizer.step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for rate in FALL[1:]:
        before = weight.item()
        scheduler.step()
        graph.replay()
        assert before - weight.item() == pytest.approx(rate, rel=1e-3)


def test_mixed_precision_with_a_fused_optimizer():
    model = OnDevice(fused=True)
    fit(ScheduleCallback(Linear()), model=model, max_steps=8, precision="16-mixed", **GPU)
    assert model.weights[0][0].item() == pytest.approx(-sum(FALL), rel=1e-4)


def deepspeed(**config):
    pytest.importorskip("deepspeed")
    return DeepSpeedStrategy(config={"zero_optimization": {"stage": 1}, "train_micro_batch_size_per_gpu": 1, **config})


@pytest.mark.parametrize("strategy", [FSDPStrategy, deepspeed])
def test_fresh_and_resumed(strategy):
    def run(*callbacks, **options):
        seen = []
        watcher = on(
            "on_before_optimizer_step", lambda trainer: seen.append(trainer.optimizers[0].param_groups[0]["lr"])
        )
        model = OnDevice()
        fit(
            ScheduleCallback(Linear()),
            watcher,
            *callbacks,
            model=model,
            strategy=strategy(),
            max_steps=8,
            **GPU,
            **options,
        )
        return seen

    assert run(every_step()) == close(FALL)
    assert run(ckpt="steps/step=3.ckpt") == close(FALL[3:])


def test_a_scheduler_in_deepspeeds_config_is_refused():
    strategy = deepspeed(scheduler={"type": "WarmupLR", "params": {}})
    with pytest.raises(ValueError, match="WarmupLR"):
        fit(ScheduleCallback(Linear()), model=OnDevice(), strategy=strategy, max_steps=8, **GPU)


@pytest.mark.parametrize("strategy", [FSDPStrategy, lambda: deepspeed(zero_optimization={"stage": 3})])
def test_param_groups_keeps_the_weight_decay(strategy):
    class Grouped(Toy):
        def configure_model(self):
            self.float().layer = torch.nn.Linear(4, 4)

        def training_step(self, batch, batch_idx):
            return self.layer(torch.ones(4, device=self.device)).sum()

        def configure_optimizers(self):
            groups = param_groups(self, 0.1, weight_decay=0.5)
            self.sizes = {group["name"]: len(group["params"]) for group in groups}
            return torch.optim.AdamW(groups)

    model = Grouped()
    fit(model=model, strategy=strategy(), val=None, max_steps=1, **GPU)
    assert model.sizes == {"decay": 1, "no_decay": 4}


@pytest.mark.parametrize("fault", [math.nan, 300])
@pytest.mark.parametrize(
    ("options", "fused"),
    [
        (lambda: {"precision": "16-mixed"}, True),
        (lambda: {"precision": "16-mixed", "gradient_clip_val": 1}, False),
        (lambda: {"strategy": FSDPStrategy()}, False),
        (lambda: {"strategy": FSDPStrategy(), "precision": "16-mixed"}, False),
    ],
    ids=["fused 16-bit", "16-bit", "FSDP", "FSDP 16-bit"],
)
def test_recovery_skips_and_rewinds(options, fused, fault):
    seen, rule = {}, ScheduleCallback()
    model = Network({30: fault}, fused=fused)
    record = on(
        "on_train_batch_end", lambda trainer: seen.setdefault(trainer.global_step, weights_and_moments(trainer))
    )
    callbacks = rule, DivergenceRecovery(), spoil(61), record
    trainer = fit(*callbacks, model=model, batches=100, val=None, max_steps=63, **GPU, **options())
    (rewind,) = [event for event in rule.events if event["kind"] == "rewind"]
    assert seen[29] != seen[30] == seen[31] != seen[32]
    assert seen[62] == seen[rewind["to_step"]] != seen[63]
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.005


def weights_and_moments(trainer):
    states = trainer.optimizers[0].state
    return [each.tolist() for parameter, state in states.items() for each in (parameter, *state.values())]


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.filterwarnings("ignore:lightning_lr")
def test_peak_auto_and_recovery_train_as_the_found_peak_does(precision, is_compiled):
    def run(peak):
        rule, model = ScheduleCallback(Linear(), peak=peak), Network({5: math.nan}, fused=True)
        if is_compiled:
            model.layers.compile()
        options = {"batches": 100, "val": None, "max_steps": 40, "precision": precision} | GPU
        fit(rule, DivergenceRecovery(), model=model, **options)
        assert [event["step"] for event in rule.events if event["kind"] == "skip"] == [6]
        return rule.peak_search, [each.tolist() for each in model.parameters()]

    search, weights = run(AutoPeak(cost=200))
    assert search.applied
    assert run(search.peak) == (None, weights)


@pytest.mark.filterwarnings("ignore:lightning_lr")
def test_a_trial_on_a_copy_of_a_sharded_model_learns_as_the_model_does():
    def losses(peak):
        torch.manual_seed(0)
        FITS.clear()
        options = {"strategy": ModelParallelStrategy(1, 1), "num_sanity_val_steps": 1} | GPU
        fit(model=Sharded("nested", peak), batches=100, max_steps=8, **options)
        return [each["losses"] for each in FITS]

    (first_trial, *later), (unsearched,) = losses(AutoPeak(cost=60)), losses(None)
    assert (len(later) > 1, len(first_trial) > 3) == (True, True)
    assert first_trial == unsearched[: len(first_trial)]
