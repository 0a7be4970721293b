"""Runs that are healthy, and yet have a loss that rises or a gradient that leaps. Recovery must leave them alone.

They train small networks on scikit-learn's copy of the UCI digits (Alpaydin and Kaynak), or on made-up numbers. Each
has a `score`, which is positive and lower if better.
"""

import copy
import functools
import math

import torch
from lightning.pytorch import LightningModule
from sklearn import datasets
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from workloads import perceptron

from lightning_lr import CosineRestarts, Cyclic, Linear

STEPS = 800


@functools.cache
def digits():
    images, labels = datasets.load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    images, labels = (torch.tensor(images, dtype=torch.float32) / 16)[order], torch.tensor(labels)[order]
    return (images[400:], labels[400:]), (images[:400], labels[:400])


class Digits(LightningModule):
    """The plain run that most others vary. A batch is the number of its step, and is drawn within `training_step`."""

    schedule, lr, outputs = Linear(warmup="5%"), 3e-3, 10

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.build()

    def build(self):
        self.network = perceptron(64, 64, 64, self.outputs)

    def draw(self, size=32, among=None):
        images, labels = digits()[0]
        pool = torch.arange(len(labels)) if among is None else among(labels).nonzero()[:, 0]
        chosen = pool[torch.randint(len(pool), (size,))]
        return images[chosen], labels[chosen]

    def loss(self, images, labels):
        return functional.cross_entropy(self.network(images), labels, label_smoothing=0.05)

    def training_step(self, step):
        return self.loss(*self.draw())

    def score(self):
        return self.loss(*digits()[1])

    def kept_its_purpose(self):
        """Whether what the run does to its weights on purpose still holds at the end."""
        return True

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], lr=self.lr)


class TasksInBlocks(Digits):
    """Two tasks take turns for 50 steps, and one has ten times the loss."""

    outputs = 12

    def task(self, number, images, labels):
        scores = self.network(images)
        if number:
            return 10 * functional.cross_entropy(scores[:, 10:], labels % 2, label_smoothing=0.2)
        return functional.cross_entropy(scores[:, :10], labels, label_smoothing=0.05)

    def training_step(self, step):
        return self.task(step // 50 % 2, *self.draw())

    def score(self):
        return self.task(0, *digits()[1]) + self.task(1, *digits()[1]) / 10


class GrowingNoise(Digits):
    def training_step(self, step):
        images, labels = self.draw()
        return self.loss(images + 0.25 * (step // 200) * torch.randn_like(images), labels)

    def score(self):
        images, labels = digits()[1]
        return self.loss(images + 0.75 * torch.randn_like(images), labels)


class LateKL(Digits):
    """A variational autoencoder whose KL weight warms up late. Its counter is a buffer."""

    def build(self):
        self.encoder, self.decoder = perceptron(64, 64, 16), perceptron(8, 64, 64)
        self.register_buffer("seen", torch.zeros(()))

    def loss(self, images, labels):
        mean, log_variance = self.encoder(images).chunk(2, 1)
        error = (self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp()) - images).square().sum(1)
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
        return (error + divergence * ((self.seen - 300) / 100).clamp(0, 1)).mean()

    def training_step(self, step):
        self.seen += 1
        return super().training_step(step)

    def score(self):
        self.seen.fill_(400)
        return super().score()


class GAN(Digits):
    lr = 1e-3

    def build(self):
        self.generator, self.critic = perceptron(8, 64, 64), perceptron(64, 64, 1)
        self.automatic_optimization = False

    def training_step(self, step):
        real, fake = self.draw()[0], self.generator(torch.randn(32, 8)).sigmoid()
        losses = (
            lambda: (functional.softplus(-self.critic(real)) + functional.softplus(self.critic(fake.detach()))).mean(),
            lambda: functional.softplus(-self.critic(fake)).mean(),
        )
        for optimizer, compute in zip(self.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss := compute())
            optimizer.step()
        return loss

    def score(self):
        return torch.cdist(digits()[1][0], self.generator(torch.randn(1000, 8)).sigmoid()).min(1).values.mean()

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters(), self.lr, (0.5, 0.999)) for each in (self.critic, self.generator)]


class Forgetting(Digits):
    """Two halves of the classes take turns for 100 steps, and the run ends on all of them."""

    def training_step(self, step):
        return self.loss(*self.draw(among=lambda labels: (labels % 2 == step // 100 % 2) | (step >= 600)))


class RareClass(Digits):
    """One class comes in one batch of 25, and in no other."""

    def training_step(self, step):
        return self.loss(*self.draw(among=lambda labels: (labels != 9) | (step % 25 == 0)))

    def loss(self, images, labels):
        return functional.cross_entropy(self.network(images), labels)


class Restarts(Digits):
    schedule, lr = CosineRestarts("25%", warmup="2%"), 2e-2


class HeavyTails(Digits):
    outputs = 1

    def training_step(self, step):
        images, labels = self.draw()
        return self.loss(images, labels + torch.distributions.StudentT(2.0).sample(labels.shape))

    def loss(self, images, labels):
        return (self.network(images)[:, 0] - labels).square().mean()


class SummedOverMore(Digits):
    """The loss is a sum, and the batches grow in stages, as sequences do in a curriculum."""

    def training_step(self, step):
        size = 8 * 3 ** (step // 200)
        return size * self.loss(*self.draw(size))


class LateMixup(Digits):
    def training_step(self, step):
        (images, labels), share = self.draw(), torch.rand(()) if step >= 300 else 1.0
        mixed = share * images + (1 - share) * images.flip(0)
        return share * self.loss(mixed, labels) + (1 - share) * self.loss(mixed, labels.flip(0))


class GrowingDropout(Digits):
    """A hook raises the dropout, so a replay of an early batch runs with the later setting."""

    def build(self):
        self.network = nn.Sequential(perceptron(64, 64), nn.ReLU(), nn.Dropout(0), perceptron(64, 10))

    def on_train_batch_start(self, step, index):
        self.network[2].p = 0.25 * (index // 200)


class SortedData(Digits):
    def training_step(self, step):
        return self.loss(*self.draw(among=lambda labels: labels == step // 4 % 10))


class LatePenalty(Digits):
    """A penalty on the size of the scores is switched on halfway, and is 20 times the loss at first."""

    def training_step(self, step):
        images, labels = self.draw()
        return self.loss(images, labels) + (step >= 400) * self.network(images).square().mean()


class NewDomain(Digits):
    """Halfway, the images are transposed for good."""

    def training_step(self, step):
        images, labels = self.draw()
        return self.loss(images.view(-1, 8, 8).mT.flatten(1) if step >= 400 else images, labels)

    def score(self):
        images, labels = digits()[1]
        return self.loss(images.view(-1, 8, 8).mT.flatten(1), labels)


class Pruning(Digits):
    """Twice, most of the weights are set to zero on purpose. So here the weights really do get worse."""

    def on_train_batch_start(self, step, index):
        for layer in self.network[::2] if index in (300, 500) else ():
            weight = layer.weight.data
            weight[weight.abs() < weight.abs().quantile(0.85)] = 0

    def kept_its_purpose(self):
        return self.sparsity > 0.8

    def on_train_batch_end(self, outputs, step, index):
        if index == 530:  # Pruned weights grow again, but stay far below the others.
            sizes = self.network[0].weight.abs()
            self.sparsity = float((sizes < sizes.quantile(0.9) / 2).float().mean())


class MeanTeacher(Digits):
    """A frozen teacher follows the student within `training_step`, and its weight in the loss ramps up."""

    def build(self):
        super().build()
        self.teacher = copy.deepcopy(self.network).requires_grad_(False)

    def training_step(self, step):
        for slow, fast in zip(self.teacher.parameters(), self.network.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.02)
        images, labels = self.draw()
        noisy = self.network(images + 0.5 * torch.randn_like(images))
        return self.loss(images, labels) + 2 * (step / STEPS) ** 2 * (noisy - self.teacher(images)).square().mean()


class Likelihood(Digits):
    """A Gaussian likelihood. Its loss falls through zero, and its gradients grow as the variance shrinks."""

    outputs = 2

    def loss(self, images, labels):
        mean, log_variance = self.network(images).unbind(1)
        return ((mean - images[:, 20:44].mean(1)).square() / log_variance.exp() + log_variance).mean() / 2

    def score(self):
        return super().score().exp()


class CyclicRate(Digits):
    schedule, lr = Cyclic(100), 3e-2


class QLearning(Digits):
    """Values are bootstrapped along a corridor of 20 cells, so the loss grows for a long time."""

    lr, target_every, cells, discount = 3e-3, 1, 20, 0.97

    def build(self):
        self.network = perceptron(self.cells, 64, 2)
        self.target = copy.deepcopy(self.network).requires_grad_(False)

    def on_train_batch_start(self, step, index):
        if index % self.target_every == 0:
            self.target.load_state_dict(self.network.state_dict())

    def training_step(self, step):
        cells, actions, codes = torch.randint(self.cells, (32,)), torch.randint(2, (32,)), torch.eye(self.cells)
        slips = torch.rand(32) < 0.2
        following = (cells + torch.where(slips, 1 - 2 * actions, 2 * actions - 1)).clamp(0, self.cells - 1)
        wanted = (following == self.cells - 1) + self.discount * self.target(codes[following]).max(1).values
        return (self.network(codes[cells]).gather(1, actions[:, None])[:, 0] - wanted).square().mean()

    def score(self):
        """The distance from the true values, which value iteration gives."""
        cells, values = torch.arange(self.cells), torch.zeros(self.cells)
        for _ in range(500):
            gains = (cells == self.cells - 1) + self.discount * values
            values = 0.8 * gains[(cells + 1).clamp(max=self.cells - 1)] + 0.2 * gains[(cells - 1).clamp(min=0)]
        return (self.network(torch.eye(self.cells)).max(1).values - values).abs().mean()


class QLearningWithTarget(QLearning):
    target_every = 10


class MaskedPruning(Digits):
    """torch's own pruning removes 70% of what is left, three times."""

    def on_train_batch_start(self, step, index):
        for layer in self.network[::2] if index in (200, 350, 500) else ():
            prune.l1_unstructured(layer, "weight", 0.5 if index == 500 else 0.7)

    def kept_its_purpose(self):
        return all(getattr(layer, "weight_mask", torch.ones(1)).mean() < 0.05 for layer in self.network[::2])


class NewHead(Digits):
    """The last layer is drawn anew twice, as some do to keep a network able to learn."""

    def on_train_batch_start(self, step, index):
        if index in (250, 500):
            self.network[-1].reset_parameters()
            self.drawn = self.network[-1].weight.detach().clone()

    def on_train_batch_end(self, outputs, step, index):
        if index == 520:
            self.likeness = torch.cosine_similarity(self.drawn.flatten(), self.network[-1].weight.flatten(), 0)

    def kept_its_purpose(self):
        return self.likeness > 0.5


class ClampedWeights(Digits):
    """Every update is followed by a clamp, whose bound tightens halfway."""

    def on_train_batch_end(self, outputs, step, index):
        for each in self.parameters():
            each.data.clamp_(*(sign * (0.3 if index < 400 else 0.08) for sign in (-1, 1)))


class Adversarial(Digits):
    """From step 300, the images are moved against the present weights."""

    def training_step(self, step):
        images, labels = self.draw()
        if step >= 300:
            (gradient,) = torch.autograd.grad(self.loss(images.requires_grad_(), labels), images)
            images = images.detach() + 0.15 * gradient.sign()
        return self.loss(images, labels)


class PseudoLabels(Digits):
    """A growing share of each batch has the network's own labels, on noisy images. Unsure batches are left out."""

    def training_step(self, step):
        images, labels = self.draw()
        if torch.rand(()) < step / STEPS:
            sureness, labels = self.network(images).detach().softmax(1).max(1)
            return self.loss(images + 0.4 * torch.randn_like(images), labels) if sureness.mean() > 0.85 else None
        return self.loss(images, labels)


class Sarsa(QLearning):
    """The targets come from the network itself, and the discount is higher."""

    discount = 0.99

    def build(self):
        super().build()
        vars(self)["target"] = lambda codes: self.network(codes).detach()

    def on_train_batch_start(self, step, index):
        pass


def final_score(model):
    torch.manual_seed(0)
    with torch.no_grad():
        score = float(model.eval().score())
    return score if math.isfinite(score) else math.inf


TUNED_ON = [TasksInBlocks, GrowingNoise, LateKL, GAN, Forgetting, RareClass, Restarts, HeavyTails, SummedOverMore]
TUNED_ON += [LateMixup, GrowingDropout, SortedData, LatePenalty, NewDomain, Pruning, MeanTeacher, Likelihood]
TUNED_ON += [CyclicRate, QLearning, QLearningWithTarget]
HELD_OUT = [MaskedPruning, NewHead, ClampedWeights, Adversarial, PseudoLabels, Sarsa]
