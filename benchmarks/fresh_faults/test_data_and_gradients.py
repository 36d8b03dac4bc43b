"""Faults of data parallelism, sharded gradients and clipping. Each docstring names its report."""

import copy
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fresh_parts import ADAMW, SGD, batches, data, mlp, placed, positions, regression, twins
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from parcheck import Flat, Partial, Shard, StepInfo, Trainer, check, check_training, kernels

TRAINING = {"loss": regression, "optimizer": ADAMW, "input_layouts": Shard(0)}


@twins
def test_own_similarity_masked_on_the_first_diagonal(ctx, bug):
    """vturrisi/solo-learn#206: the mask of a sample against itself ignores the rank's offset."""

    def simclr(z, ids, all_z, all_ids, offset):
        similarity = (z @ all_z.T / 0.5).exp()
        itself = positions(ctx, len(z), offset)[:, None] == positions(ctx, len(all_z))
        same = ids[:, None] == all_ids
        positive, negative = (similarity * (same & ~itself)).sum(1), (similarity * ~same).sum(1)
        return -(positive / (positive + negative)).log().mean()

    def loss(model, batch):
        z, ids = F.normalize(model(batch[0])), batch[1]
        return simclr(z, ids, z, ids, 0)

    def parallel_loss(model, batch):
        z, ids = F.normalize(model(batch[0])), batch[1]
        offset = 0 if bug else ctx.rank * len(z)  # fault
        return simclr(z, ids, kernels.all_gather(z, 0), kernels.gather(ids, 0), offset)

    views = [(data(ctx, 16, 8), positions(ctx, 16) // 2) for _ in range(3)]
    oracle, options = mlp(ctx), TRAINING | {"loss": loss, "parallel_loss": parallel_loss}
    check_training(DDP(copy.deepcopy(oracle)), oracle, views, **options)


@twins
def test_ddp_unwrapped_before_training(ctx, bug):
    """ORNL/HydraGNN#136: the loop calls the module inside DDP, so each rank trains its own."""

    def parallel_loss(model, batch):
        model = model.module if bug else model  # fault
        return regression(model, batch)

    oracle = mlp(ctx)
    parallel = DDP(copy.deepcopy(oracle))
    check_training(parallel, oracle, batches(ctx), parallel_loss=parallel_loss, **TRAINING)


@twins(world=3)
def test_padded_samples_in_the_statistics(ctx, bug):
    """mllam/neural-lam#748: the wrong rows are dropped as the sampler's padding."""

    def moments(means, squares):
        mean = means.mean(0)
        return mean, (squares.mean(0) - mean.square()).sqrt()

    def parallel(samples):
        count = len(samples)
        indices = positions(ctx, math.ceil(count / ctx.world) * ctx.world)[ctx.rank :: ctx.world]
        own = samples[indices.clamp(max=count - 1)]
        means, squares = kernels.gather(own.mean(1), 0), kernels.gather(own.square().mean(1), 0)
        real = slice(count) if bug else kernels.gather(indices, 0) < count  # fault
        return moments(means[real], squares[real])

    check(parallel, lambda x: moments(x.mean(1), x.square().mean(1)), data(ctx, 13, 10, 6))


@twins(world=4, mesh={"dp": 2, "cp": 2})
def test_averaging_undone_without_the_context_ranks(ctx, bug):
    """NovaSky-AI/SkyRL#1420: the factor that undoes DDP's mean counts only the data ranks."""
    dp, cp = ctx.mesh["dp"], ctx.mesh["cp"]

    def loss(model, batch):
        return F.mse_loss(model(batch[0]), batch[1], reduction="sum") / 32

    def parallel_loss(model, batch):
        errors = (model(batch[0]) - batch[1]).square().sum(-1)
        total = kernels.gather(errors, 1, group=cp.get_group()).sum() / 32
        factor = dp.size() if bug else dp.size() * cp.size()  # fault
        total.register_hook(lambda grad: grad * factor)
        return total

    oracle = mlp(ctx)
    check_training(
        DDP(copy.deepcopy(oracle)),
        oracle,
        [(data(ctx, 4, 8, 8), data(ctx, 4, 8, 6)) for _ in range(3)],
        loss=loss,
        parallel_loss=parallel_loss,
        optimizer=ADAMW,
        input_layouts=Shard(0, axis="dp") & Shard(1, axis="cp"),
        loss_layout=Partial(axis="dp"),
    )


@twins
def test_shard_groups_of_one_never_synchronise(ctx, bug):
    """verl-project/verl#7493: with `fsdp_size=1`, gradients are reduced over a group of one."""
    mesh = init_device_mesh(ctx.device.type, (ctx.world, 1), mesh_dim_names=("ddp", "fsdp"))
    oracle, options = mlp(ctx), TRAINING | {"input_layouts": Shard(0, axis="ddp")}
    parallel = fully_shard(copy.deepcopy(oracle), mesh=mesh["fsdp"] if bug else mesh)  # fault
    check_training(parallel, oracle, batches(ctx), mesh=mesh, **options)


@twins
def test_micro_step_counter_starts_one_higher(ctx, bug):
    """deepspeedai/DeepSpeed#6550: the count is reset to another value than it starts from."""

    class Zero2(Trainer):
        def __init__(self, model):
            self.model, self.micro_step = model, 0
            self.shards = {
                name: weight.detach().flatten().chunk(ctx.world)[ctx.rank].clone()
                for name, weight in model.named_parameters()
            }
            for shard in self.shards.values():
                shard.grad = torch.zeros_like(shard)
            self.optimizer = SGD(self.shards.values())

        def backward(self, microbatches):
            total = 0
            for batch in microbatches:
                self.micro_step += 1
                (loss := regression(self.model, batch) / len(microbatches)).backward()
                total += loss.detach()
                for name, weight in self.model.named_parameters():
                    own = kernels.reduce_scatter(weight.grad.flatten() / ctx.world, 0)
                    if self.micro_step == 1:
                        self.shards[name].grad.copy_(own)
                    else:
                        self.shards[name].grad.add_(own)
                    weight.grad = None
            return total

        def grads(self):
            return {name: shard.grad for name, shard in self.shards.items()}

        def params(self):
            return self.shards

        @torch.no_grad()
        def step(self):
            self.optimizer.step()
            for name, weight in self.model.named_parameters():
                weight.copy_(kernels.gather(self.shards[name], 0).view_as(weight))
            self.micro_step = -1 if bug else 0  # fault
            return StepInfo()

    oracle, options = mlp(ctx), TRAINING | {"optimizer": SGD, "param_layouts": Flat()}
    check_training(Zero2(copy.deepcopy(oracle)), oracle, batches(ctx), accumulate=4, **options)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def rescale(grads, largest, norm):
    for grad in grads:
        local(grad).mul_((largest / (norm + 1e-6)).clamp(max=1))
    return norm


@twins(world=4, mesh={"replicate": 2, "shard": 2})
def test_hybrid_norm_summed_over_the_replicas(ctx, bug):
    """ByteDance-Seed/VeOmni#184: under HSDP the squared norm is summed over the replicas too."""

    def clip(weights, largest):
        grads = [weight.grad for weight in weights]
        squares = sum(local(grad).square().sum() for grad in grads)
        dist.all_reduce(squares, group=None if bug else ctx.mesh.get_group("shard"))  # fault
        return rescale(grads, largest, squares.sqrt())

    oracle, options = mlp(ctx), TRAINING | {"input_layouts": Shard(0, axis=("replicate", "shard"))}
    parallel = fully_shard(copy.deepcopy(oracle), mesh=ctx.mesh)
    check_training(parallel, oracle, batches(ctx), clip=0.1, parallel_clip=clip, **options)


@twins
def test_replicated_gradients_counted_on_each_rank(ctx, bug):
    """NVIDIA-NeMo/RL#3788: what the plan leaves whole enters the norm once for each rank."""

    def clip(weights, largest):
        grads, squares = [weight.grad for weight in weights], 0
        for grad in grads:
            is_split = isinstance(grad, DTensor) and grad.placements[0].is_shard()
            copies = 1 if bug or is_split else ctx.world  # fault
            squares = squares + local(grad).square().sum() / copies
        dist.all_reduce(squares)
        return rescale(grads, largest, squares.sqrt())

    oracle = placed(ctx, nn.Sequential(nn.LayerNorm(8), *mlp(ctx)))
    plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
    check_training(
        parallelize_module(copy.deepcopy(oracle), ctx.mesh, plan),
        oracle,
        batches(ctx),
        loss=regression,
        optimizer=lambda weights: ADAMW(weights, foreach=False),
        clip=0.1,
        parallel_clip=clip,
    )


@twins
def test_infinity_norm_taken_to_the_power_of_zero(ctx, bug):
    """meta-pytorch/torchrec#3199: the root is taken of an infinity norm too, which makes it 1."""
    order = "inf"

    def parallel(*grads):
        power = float(order)
        total = torch.stack([grad.norm(power) for grad in grads]).norm(power)
        if power == math.inf:
            dist.all_reduce(total, dist.ReduceOp.MAX)
        else:
            dist.all_reduce(total.pow_(power))
        if (order if bug else power) != math.inf:  # fault
            total = total ** (1 / power)
        return [grad * (0.5 / (total + 1e-6)).clamp(max=1) for grad in grads]

    def oracle(*grads):
        total = nn.utils.get_total_norm(grads, math.inf)
        return [grad * (0.5 / (total + 1e-6)).clamp(max=1) for grad in grads]

    grads = data(ctx, 12, 8), data(ctx, 12), data(ctx, 6, 12)
    check(parallel, oracle, grads, input_layouts=Shard(0), output_layouts=Shard(0))
