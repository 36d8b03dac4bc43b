"""Faults of the training loop: losses, accumulation, clipping and updates."""

import copy
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from parcheck import Replicate, Shard, StepInfo, Trainer, check, check_training, kernels
from parcheck.catalogue.parts import WIDTH, average_gradients, bug, constant, placed, sum_gradients

SGD = partial(torch.optim.SGD, lr=1.0)


def batches(ctx):
    return [constant(ctx, 48, WIDTH) for _ in range(3)]


def squares(model, x):
    return model(x).float().square().mean()


def gathered_squares(model, x):
    return kernels.gather(model(x), 1).float().square().mean()


def clip_by(norm, weights, largest):
    for weight in weights:
        weight.grad *= (largest / (norm + 1e-6)).clamp(max=1)
    return norm


def squared(weights):
    return sum(weight.grad.float().square().sum() for weight in weights)


@bug("local-statistic")
def test_mean_of_per_rank_means(ctx, faulty):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).float(), batch[1])

    def over_all_tokens(model, batch):
        total = F.cross_entropy(model(batch[0]).float(), batch[1], reduction="sum")
        return total * ctx.world / kernels.all_reduce((batch[1] >= 0).sum())

    steps = [(x, ctx.randint(8, (48,))) for x in batches(ctx)]
    for _, labels in steps:
        labels[: 36 // ctx.world] = -100
    oracle = placed(ctx, nn.Linear(WIDTH, 8))
    check_training(
        copy.deepcopy(oracle),
        oracle,
        steps,
        loss=loss,
        parallel_loss=loss if faulty else over_all_tokens,
        optimizer=SGD,
        input_layouts=Shard(0),
        after_backward=average_gradients,
    )


class Lars(torch.optim.Optimizer):
    def __init__(self, weights, total=lambda square: square):
        super().__init__(weights, {})
        self.total = total

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            size, slope = (self.total(t.float().square().sum()) for t in (weight, weight.grad))
            weight -= 0.5 * (size / slope).sqrt() * weight.grad


@bug("local-statistic")
def test_layerwise_optimizer_takes_norms_on_a_shard(ctx, faulty):
    loudness = torch.linspace(0.2, 2, WIDTH, device=ctx.device)
    check_training(
        placed(ctx, nn.Linear(WIDTH, WIDTH // ctx.world)),
        placed(ctx, nn.Linear(WIDTH, WIDTH)),
        batches(ctx),
        loss=lambda model, x: (model(x) * loudness).square().mean(),
        parallel_loss=lambda model, x: (kernels.gather(model(x), 1) * loudness).square().mean(),
        optimizer=Lars,
        parallel_optimizer=Lars if faulty else partial(Lars, total=kernels.all_reduce),
        param_layouts={"*": Shard(0)},
        load=True,
    )


@bug("clipping")
def test_each_stage_clips_by_its_own_norm(ctx, faulty):
    def clip(weights, largest):
        total = squared(weights) if faulty else kernels.all_reduce(squared(weights))
        return clip_by(total.sqrt(), weights, largest)

    def loss(stages, x, finish=lambda y: y):
        return finish(sum(stage(x).float() for stage in stages.values())).square().mean()

    stages = {str(rank): nn.Linear(WIDTH, WIDTH) for rank in range(ctx.world)}
    oracle = placed(ctx, nn.ModuleDict(stages))
    check_training(
        nn.ModuleDict({str(ctx.rank): copy.deepcopy(oracle[str(ctx.rank)])}),
        oracle,
        batches(ctx),
        loss=loss,
        parallel_loss=partial(loss, finish=kernels.all_reduce),
        optimizer=SGD,
        clip=0.2,
        parallel_clip=clip,
    )


class Mixed(nn.Module):
    """A replicated layer, and then a column-parallel one."""

    def __init__(self, outputs, enter=lambda x: x):
        super().__init__()
        self.shared, self.column = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, outputs)
        self.enter = enter

    def forward(self, x):
        return self.column(self.enter(self.shared(x)))


def train_mixed(ctx, clip):
    model = placed(ctx, Mixed(WIDTH // ctx.world, kernels.copy))
    shared, column = list(model.shared.parameters()), list(model.column.parameters())
    check_training(
        model,
        placed(ctx, Mixed(WIDTH)),
        batches(ctx),
        loss=squares,
        parallel_loss=gathered_squares,
        optimizer=partial(SGD, lr=10.0),
        param_layouts={"column.*": Shard(0)},
        load=True,
        clip=0.05,
        parallel_clip=lambda _, largest: clip(shared, column, largest),
    )


@bug("clipping")
def test_replicated_gradients_counted_once_per_rank(ctx, faulty):
    def clip(shared, column, largest):
        total = kernels.all_reduce(squared(column) + squared(shared) / (1 if faulty else ctx.world))
        return clip_by(total.sqrt(), shared + column, largest)

    train_mixed(ctx, clip)


@bug("replicas-differ")
def test_replicated_weights_clipped_on_rank_0_only(ctx, faulty):
    def clip(shared, column, largest):
        total = kernels.all_reduce(squared(column)) + squared(shared)
        return clip_by(total.sqrt(), column if faulty and ctx.rank else shared + column, largest)

    train_mixed(ctx, clip)


@bug("replicas-differ")
def test_ranks_seeded_apart_and_never_broadcast(ctx, faulty):
    def seeded(seed):
        torch.manual_seed(seed)
        return placed(ctx, nn.Linear(WIDTH, WIDTH))

    model = seeded(ctx.rank)
    for weight in [] if faulty else model.parameters():
        dist.broadcast(weight.detach(), 0)
    rows = {"input_layouts": Shard(0), "output_layouts": Shard(0)}
    check(model, seeded(0), ctx.randn(24, WIDTH), **rows, after_backward=sum_gradients)


class DataParallel(Trainer):
    """Plain SGD. The cases below each replace one part of it."""

    def __init__(self, model):
        self.model = model

    def accumulate(self, loss, count):
        (loss / count).backward()

    def backward(self, microbatches):
        losses = [squares(self.model, x) for x in microbatches]
        for loss in losses:
            self.accumulate(loss, len(losses))
        average_gradients(self.model)
        return torch.stack(losses).mean().detach()

    def grads(self):
        return {name: weight.grad for name, weight in self.model.named_parameters()}

    def step(self):
        for name, gradient in self.grads().items():
            self.params()[name].detach().sub_(gradient)
        self.model.zero_grad()
        return StepInfo()

    def params(self):
        return dict(self.model.named_parameters())


def train_data_parallel(ctx, trainer, **options):
    oracle = placed(ctx, nn.Linear(WIDTH, WIDTH))
    options |= {"loss": squares, "optimizer": SGD, "input_layouts": Shard(0)}
    check_training(trainer(copy.deepcopy(oracle)), oracle, batches(ctx), **options)


@bug("accumulation")
def test_running_gradient_divided_on_every_pass(ctx, faulty):
    class Dividing(DataParallel):
        def accumulate(self, loss, count):
            loss.backward()
            for gradient in self.grads().values():
                gradient /= count

    train_data_parallel(ctx, Dividing if faulty else DataParallel, accumulate=2)


@bug("accumulation")
def test_running_gradient_overwritten(ctx, faulty):
    class Overwriting(DataParallel):
        def accumulate(self, loss, count):
            self.model.zero_grad()
            super().accumulate(loss, count)

    train_data_parallel(ctx, Overwriting if faulty else DataParallel, accumulate=2)


@bug("wrong-update")
def test_weights_are_gathered_late(ctx, faulty):
    class Partitioned(DataParallel):
        def __init__(self, model):
            super().__init__(model)
            whole = model.state_dict()
            self.shards = {name: kernels.split(weight, 0) for name, weight in whole.items()}

        def gather(self):
            self.model.load_state_dict({n: kernels.gather(s, 0) for n, s in self.shards.items()})

        def step(self):
            if faulty:
                self.gather()
            for name, gradient in self.grads().items():
                self.shards[name] -= kernels.split(gradient, 0)
            if not faulty:
                self.gather()
            self.model.zero_grad()
            return StepInfo()

        def params(self):
            return self.shards

    train_data_parallel(ctx, Partitioned, param_layouts={"*": Shard(0, grad=Replicate())})
