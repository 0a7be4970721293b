"""`peak="auto"` through the helper, on models that are sharded in several ways. test_devices.py judges the results."""

import warnings

import torch
from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_lr import AutoPeak, in_trial, with_schedule
from tests.harness import loader, recording, trainer_with, used
from tests.programs.two_ranks import report

LAYOUTS = ("nested", "whole module", "tied", "meta", "bf16", "recomputed", "tensor parallel", "validated", "hooked")
Adam = recording(torch.optim.Adam)
FITS = []  # What each fit saw: the trials, and then the real run.


class Sharded(LightningModule):
    """The first and the last layer have an odd number of rows, so FSDP2 pads their shards."""

    def __init__(self, layout, peak):
        super().__init__()
        self.layout, self.peak, self.layers = layout, peak, None

    def configure_model(self):
        if self.layers is not None:
            return
        with torch.device("meta" if self.layout == "meta" else "cpu"):
            layers = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
        self.layers, fsdp = layers, torch.distributed.fsdp
        if self.layout == "tensor parallel":
            plan = {"2": ColwiseParallel(), "3": RowwiseParallel()}
            parallelize_module(layers, self.device_mesh["tensor_parallel"], plan)
        if self.layout == "recomputed":
            layers[1] = checkpoint_wrapper(layers[1])
        if self.layout == "tied":
            layers[3].weight = layers[2].weight
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if self.layout == "bf16" else None)
        for part in (layers[1], [layers[2], layers[3]], self if self.layout == "whole module" else layers):
            fsdp.fully_shard(part, mesh=self.device_mesh["data_parallel"], mp_policy=policy)

    def forward(self, inputs):
        return self.layers(inputs).float()

    def loss(self, batch):
        inputs = torch.randn(128, 4, generator=torch.Generator().manual_seed(int(batch))).to(self.device)
        return (self(inputs) - inputs[:, :1]).square().mean()

    def on_fit_start(self):
        if self.layout == "hooked" and self.global_rank:  # Only rank 1 can see that a repeat would do harm.
            self.layers[0].register_forward_hook(lambda _, __, output: output * 0.5)
        self.trainer.strategy.barrier()  # So the ranks must repeat this hook together, or not at all.

    def on_train_start(self):
        held = {"groups": len(torch.distributed.distributed_c10d._world.pg_map), "room": room_for_weights(self)}
        FITS.append({"is_trial": in_trial(self.trainer), "held": held, "losses": []})

    def training_step(self, batch):
        loss = self.loss(batch)
        FITS[-1]["losses"].append(self.all_gather(loss.detach()).tolist())
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), batch_size=1)

    def configure_optimizers(self):
        return with_schedule(self, Adam(self.parameters(), lr=0.003), peak=self.peak)


def room_for_weights(model):
    """The bytes that a layer's whole weights take on this rank, while the layer does not run."""
    state = torch.distributed.fsdp.fully_shard.state(model.layers[1])
    wholes = [each for parameter in state._fsdp_param_group.fsdp_params for each in parameter.all_gather_outputs]
    return [each.untyped_storage().nbytes() for each in wholes]


def run(layout, peak):
    seed_everything(0)
    FITS.clear()
    strategy = ModelParallelStrategy(*(1, 2) if layout == "tensor parallel" else (2, 1))
    sanity_batches = 0 if layout in ("tied", "meta") else 1  # Before its first call, FSDP2 has less state.
    trainer = trainer_with(max_steps=8, devices=2, strategy=strategy, num_sanity_val_steps=sanity_batches)
    model = Sharded(layout, peak)
    if layout == "validated":
        trainer.validate(model, loader(2), verbose=False)
    trainer.fit(model, loader(100), loader(2))
    search = trainer.callbacks[0].peak_search
    weights = [each.full_tensor().tolist() for each in model.state_dict().values()]
    rates = used(trainer.optimizers[0])
    return {"peak": search and search.peak, "rates": rates, "weights": weights, "fits": FITS.copy()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for layout in LAYOUTS:
        auto = run(layout, AutoPeak(cost=48))
        results = {"auto": auto, "given": run(layout, auto["peak"]), "plain": run(layout, None)}
        report(layout, torch.distributed.get_rank(), results)
