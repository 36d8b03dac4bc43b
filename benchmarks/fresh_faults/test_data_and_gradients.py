"""Faults of data parallelism, sharded gradients and clipping. Each docstring names its report."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fresh_parts import (
    SGD,
    TRAINING,
    Engine,
    average_gradients,
    batches,
    data,
    mlp,
    placed,
    positions,
    regression,
    twins,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from parcheck import Shard, check, check_training, kernels

PLAIN = TRAINING | {"optimizer": SGD}


@twins
def test_synchronisation_switched_on_after_the_forward_pass(ctx, bug):
    """karpathy/build-nanogpt#30: DDP's flag is set before backward, but forward reads it."""

    class Loop(Engine):
        def backward(self, microbatches):
            total = 0
            for n, batch in enumerate(microbatches, 1):
                if not bug:
                    wrapped.require_backward_grad_sync = n == len(microbatches)  # fault
                loss = regression(wrapped, batch) / len(microbatches)
                wrapped.require_backward_grad_sync = n == len(microbatches)  # fault
                loss.backward()
                total += loss.detach()
            return total

    wrapped = DDP(copy.deepcopy(oracle := mlp(ctx)))
    check_training(Loop(wrapped.module), oracle, batches(ctx), accumulate=4, **PLAIN)


@twins(world=3)
def test_rows_repeated_as_padding_keep_their_advantage(ctx, bug):
    """verl-project/verl-omni#602: rows that are duplicated to fill the ranks enter the loss."""

    def terms(model, x, advantages):
        return -model(x).log_softmax(-1)[:, 0] * advantages

    def parallel_loss(model, batch):
        x, advantages = batch
        count, extra = len(x), -len(x) % ctx.world
        padding = advantages[:extra] if bug else advantages.new_zeros(extra)  # fault
        x, advantages = torch.cat([x, x[:extra]]), torch.cat([advantages, padding])
        own = (each.chunk(ctx.world)[ctx.rank] for each in (x, advantages))
        return kernels.all_reduce(terms(model, *own).sum() / count)

    def sum_gradients(model):
        for weight in model.parameters():
            dist.all_reduce(weight.grad)

    oracle = mlp(ctx)
    check_training(
        copy.deepcopy(oracle),
        oracle,
        [(x, target[:, 0]) for x, target in batches(ctx)],
        loss=lambda model, batch: terms(model, *batch).mean(),
        parallel_loss=parallel_loss,
        after_backward=sum_gradients,
        optimizer=SGD,
    )


@twins(world=3)
def test_batch_norm_backward_assumes_equal_batches(ctx, bug):
    """pytorch/pytorch#36382: with uneven batches, backward takes a mean of the ranks' means."""

    class SyncNorm(torch.autograd.Function):
        @staticmethod
        def forward(saved, x):
            sums = torch.stack([torch.ones_like(x), x, x.square()]).sum(1)
            dist.all_reduce(sums)
            mean, square = sums[1:] / sums[0]
            saved.count, saved.scale = sums[0], (square - mean.square() + 1e-5).rsqrt()
            saved.save_for_backward(out := (x - mean) * saved.scale)
            return out

        @staticmethod
        def backward(saved, grad):
            (out,) = saved.saved_tensors
            count = len(grad) * ctx.world if bug else saved.count  # fault
            means = torch.stack([grad, grad * out]).sum(1) / count
            dist.all_reduce(means)
            return (grad - means[0] - out * means[1]) * saved.scale

    def oracle(x):
        return F.batch_norm(x, None, None, training=True)

    rows = Shard(0, sizes=[3, 6, 11])
    check(SyncNorm.apply, oracle, ctx.randn(20, 8), input_layouts=rows, output_layouts=rows)


class Quantiser(nn.Module):
    """Takes a step on its own codebook inside the forward pass."""

    def __init__(self, synchronise=False):
        super().__init__()
        self.synchronise = synchronise
        self.register_buffer("codebook", torch.linspace(-30, 30, 48).sin().view(6, 8))

    def forward(self, x):
        codes = torch.cdist(x, self.codebook).argmin(-1)
        with torch.enable_grad():
            codebook = self.codebook.clone().requires_grad_()
            (grad,) = torch.autograd.grad(F.mse_loss(codebook[codes], x), codebook)
        if self.synchronise:
            dist.all_reduce(grad.div_(dist.get_world_size()))  # fault
        self.codebook.sub_(grad, alpha=0.5)  # fault
        return self.codebook[codes]


@twins
def test_inner_step_on_an_unsynchronised_gradient(ctx, bug):
    """lucidrains/vector-quantize-pytorch#222: the codebook's own step uses the local gradient."""
    pair = Quantiser(not bug).to(ctx.device), Quantiser().to(ctx.device)
    check(*pair, data(ctx, 24, 8), input_layouts=Shard(0), output_layouts=Shard(0))


@twins
def test_micro_batch_losses_not_divided(ctx, bug):
    """karpathy/nanoGPT#206: backward runs on a loss that is not divided by the micro-steps."""

    class Loop(Engine):
        def backward(self, microbatches):
            losses = []
            for n, batch in enumerate(microbatches, 1):
                wrapped.require_backward_grad_sync = n == len(microbatches)
                loss = regression(wrapped, batch)
                (loss if bug else loss / len(microbatches)).backward()  # fault
                losses.append(loss.detach())
            return torch.stack(losses).mean()

    wrapped = DDP(copy.deepcopy(oracle := mlp(ctx)))
    check_training(Loop(wrapped.module), oracle, batches(ctx), accumulate=4, **PLAIN)


@twins
def test_every_backward_is_a_boundary(ctx, bug):
    """allenai/open-instruct#1498: each backward pass resets ZeRO-2's accumulator."""

    class Zero(Engine):
        accumulated = None

        def epilogue(self, boundary):
            average_gradients(self.model)
            fresh, earlier = super().grads(), self.accumulated or {}
            self.accumulated = {name: grad + earlier.get(name, 0) for name, grad in fresh.items()}
            self.model.zero_grad()
            if boundary:
                self.averaged, self.accumulated = self.accumulated, None

        def backward(self, microbatches):
            total = 0
            for n, batch in enumerate(microbatches, 1):
                (loss := regression(self.model, batch) / len(microbatches)).backward()
                self.epilogue(boundary=bug or n == len(microbatches))  # fault
                total += loss.detach()
            for name, weight in self.params().items():
                weight.grad = self.averaged[name]
            return total

    oracle = mlp(ctx)
    check_training(Zero(copy.deepcopy(oracle)), oracle, batches(ctx), accumulate=2, **PLAIN)


@twins(world=4)
def test_gradient_of_exactly_a_bucket_is_not_reduced(ctx, bug):
    """deepspeedai/DeepSpeed#4321: a parameter of exactly the bucket's size is never reduced."""
    capacity = 72

    def reduce(model):
        grads = [weight.grad for weight in model.parameters()]
        small = [grad for grad in grads if grad.numel() < capacity]
        large = [grad for grad in grads if grad.numel() > capacity - (0 if bug else 1)]  # fault
        for bucket in [small, *([grad] for grad in large)]:
            flat = torch.cat([grad.flatten() for grad in bucket]) / ctx.world
            dist.all_reduce(flat)
            for grad, part in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
                grad.copy_(part.view_as(grad))

    oracle = mlp(ctx)
    check_training(copy.deepcopy(oracle), oracle, batches(ctx), after_backward=reduce, **TRAINING)


def orthogonalised(grad):
    x = grad / grad.norm()
    for _ in range(5):
        x = 1.5 * x - 0.5 * x @ x.T @ x
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.02})

    def direction(self, weight):
        return orthogonalised(weight.grad)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.sub_(self.direction(weight), alpha=group["lr"])


@twins
def test_muon_sees_a_half_reduced_gradient(ctx, bug):
    """deepspeedai/DeepSpeed#7878: only a rank's own partition of the matrix has been reduced."""

    class Partitioned(Muon):
        def direction(self, weight):
            return kernels.gather(orthogonalised(weight.grad).chunk(ctx.world)[ctx.rank], 0)

    def reduce(model):
        for weight in model.parameters():
            own = kernels.reduce_scatter(weight.grad / ctx.world, 0)
            weight.grad.chunk(ctx.world)[ctx.rank].copy_(own)
            if not bug:
                weight.grad.copy_(kernels.gather(own, 0))  # fault

    layers = nn.Linear(8, 12, bias=False), nn.Tanh(), nn.Linear(12, 6, bias=False)
    oracle = placed(ctx, nn.Sequential(*layers))
    options = {"optimizer": Muon, "parallel_optimizer": Partitioned, "after_backward": reduce}
    check_training(copy.deepcopy(oracle), oracle, batches(ctx), **TRAINING | options)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(20, 8), nn.Linear(8, 8)
        self.head = nn.Linear(8, 20, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.mix(self.embedding(tokens)).tanh())


@twins
def test_tie_lost_when_the_model_is_materialised(ctx, bug):
    """huggingface/accelerate#3154: `to_empty`, module by module, unties a shared weight."""

    def loss(model, tokens):
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    oracle = placed(ctx, Tied())
    with torch.device("meta"):
        model = Tied()
    for module in model.modules():
        module.to_empty(device=ctx.device, recurse=False)  # fault
    if not bug:
        model.head.weight = model.embedding.weight  # fault
    model.load_state_dict(oracle.state_dict())
    tokens = [(positions(ctx, 48, n).square() * 7 % 19).view(8, 6) for n in range(3)]
    check_training(fully_shard(model, mesh=ctx.mesh), oracle, tokens, **PLAIN | {"loss": loss})


@twins
def test_clip_coefficient_computed_and_dropped(ctx, bug):
    """paiml/aprender#2112: one trainer computes the clipping factor, and never applies it."""

    def clip(weights, limit):
        grads = [weight.grad.to_local() for weight in weights]
        squares = sum(grad.square().sum() for grad in grads)
        dist.all_reduce(squares)
        scale = (limit / (squares.sqrt() + 1e-6)).clamp(max=1)
        for grad in () if bug else grads:
            grad.mul_(scale)  # fault
        return squares.sqrt()

    model = fully_shard(copy.deepcopy(oracle := mlp(ctx)), mesh=ctx.mesh)
    check_training(model, oracle, batches(ctx), clip=0.1, parallel_clip=clip, **PLAIN)
