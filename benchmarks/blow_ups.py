"""Runs that die in other ways than by too high a peak. Each is compared with itself without the fault."""

import torch
from awkward_runs import Digits


class Faulty(Digits):
    has_fault = True

    @classmethod
    def healthy(cls):
        return type(cls.__name__, (cls,), {"has_fault": False})


class GiantUpdate(Faulty):
    """A fault in the optimizer's state makes one update a thousand times too large."""

    def on_before_optimizer_step(self, optimizer):
        if self.has_fault and self.global_step == 300:
            for state in optimizer.state.values():
                state["exp_avg"].mul_(1000)


class BehindAGuard(Faulty):
    """The loss overflows from some step on, and the module returns None for it."""

    def on_train_batch_start(self, step, index):
        if self.has_fault and index == 300:
            self.network[0].weight.data.mul_(1e20)
            self.network[2].weight.data.mul_(1e20)

    def training_step(self, step):
        loss = super().training_step(step)
        return loss if loss.isfinite() else None


class RefusedNaN(Faulty):
    """`torch.distributions` raises on five batches with NaN, and then on weights with NaN."""

    def training_step(self, step):
        images, labels = self.draw()
        if self.has_fault and step in (100, 101, 250, 400, 650):
            images = images * torch.nan
        torch.distributions.Categorical(logits=self.network(images))
        return self.loss(images, labels)

    def on_train_batch_start(self, step, index):
        if self.has_fault and index == 500:
            self.network[2].bias.data[0] = torch.nan


class WrongScale(Faulty):
    """A shard of 30 batches has its images from 0 to 255, and its labels shifted."""

    def training_step(self, step):
        images, labels = self.draw()
        if self.has_fault and 400 <= step < 430:
            return self.loss(255 * images, (labels + 1) % 10)
        return self.loss(images, labels)


KINDS = [GiantUpdate, BehindAGuard, RefusedNaN, WrongScale]
