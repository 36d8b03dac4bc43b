"""Faults of data parallelism and of sharded optimizers. Each docstring names its report."""

import copy
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fresh_parts import data, placed, positions, twins
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD, AdamW

from parcheck import Shard, StepInfo, Trainer, check, check_training, kernels
from parcheck.catalogue.parts import average_gradients

ADAMW = partial(AdamW, lr=1e-2, weight_decay=0.1)


def squares(model, x):
    return (model(x) - 1).square().mean()


def mlp(ctx):
    return placed(ctx, nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 6)))


def train(ctx, wrap=DDP, **options):
    oracle, batches = mlp(ctx), [data(ctx, 16, 8) for _ in range(4)]
    options = {"loss": squares, "optimizer": ADAMW, "input_layouts": Shard(0)} | options
    check_training(wrap(copy.deepcopy(oracle)), oracle, batches, **options)


@twins
def test_embeddings_gathered_but_not_their_labels(ctx, bug):
    """modelscope/ms-swift#10069: the local labels cut the gathered embeddings into samples."""

    def contrast(z, starts):
        anchors = starts.nonzero()[:, 0]
        return F.cross_entropy(z[anchors] @ z.T, anchors + 1)

    def parallel(z, starts):
        starts = starts if bug else kernels.gather(starts, 0)  # fault
        return contrast(kernels.gather(z, 0), starts)

    check(
        parallel,
        contrast,
        (ctx.randn(12, 8), (positions(ctx, 12) % 3 == 0).long()),
        input_layouts=Shard(0),
    )


@twins
def test_cross_correlation_reduced_outside_autograd(ctx, bug):
    """lightly-ai/lightly#1977: under DDP the gradient is 1/world of what it should be."""

    def loss(model, x, reduce=lambda c: c):
        z = model(x)
        return (reduce(z.T @ z / len(z)) - torch.eye(6, device=x.device)).square().sum()

    def reduce(c):
        c = kernels.all_reduce(c / ctx.world)
        return c if bug else kernels.copy(c)  # fault

    train(ctx, loss=loss, parallel_loss=partial(loss, reduce=reduce))


@twins
def test_dice_gathers_by_cat_for_stack(ctx, bug):
    """ScrollPrize/villa#1501: with no axis for the ranks, the sums run over the classes too."""

    def parallel(p, truth):
        overlap, size = (p.sigmoid() * truth).sum(-1), (p.sigmoid() + truth).sum(-1)
        overlap, size = (kernels.gather(t if bug else t[None], 0) for t in (overlap, size))  # fault
        return (2 * overlap.sum(0).sum(0) / size.sum(0).sum(0)).mean()

    def oracle(p, truth):
        return (2 * (p.sigmoid() * truth).sum((0, 2)) / (p.sigmoid() + truth).sum((0, 2))).mean()

    truth = (data(ctx, 4, 3, 20) > positions(ctx, 3)[:, None] - 1).to(ctx.dtype)
    check(parallel, oracle, (ctx.randn(4, 3, 20), truth), input_layouts=Shard(0))


@twins
def test_local_sum_over_the_global_count(ctx, bug):
    """ORNL/HydraGNN#116: each rank divides its own sum by the number of all samples."""

    def parallel_loss(model, x):
        return (model(x) - 1).square().mean(1).sum() / (16 if bug else len(x))  # fault

    train(ctx, parallel_loss=parallel_loss)


class SyncNorm(nn.Module):
    is_parallel, own_count, unbiased = False, False, True

    def __init__(self):
        super().__init__()
        self.register_buffer("running_var", torch.ones(8))

    def forward(self, x):
        means, variances, counts = x.mean(0)[None], x.var(0, False)[None], x.new_tensor([[len(x)]])
        if self.is_parallel:
            means, variances, everyone = (
                kernels.all_gather(t, 0) for t in (means, variances, counts)
            )
            counts = counts.expand_as(everyone) if self.own_count else everyone  # fault
        total = counts.sum()
        mean = (means * counts).sum(0) / total
        variance = ((variances + (means - mean).square()) * counts).sum(0) / total
        stored = variance * total / (total - 1) if self.unbiased else variance  # fault
        self.running_var.lerp_(stored.detach(), 0.1)
        return (x - mean) * (variance + 1e-5).rsqrt()


def check_norm(ctx, rows, **flags):
    parallel = copy.deepcopy(oracle := SyncNorm().to(ctx.device))
    vars(parallel).update(flags, is_parallel=True)
    check(parallel, oracle, ctx.randn(12, 8), input_layouts=rows, output_layouts=rows)


@twins
def test_sync_norm_takes_its_own_count_for_all(ctx, bug):
    """pytorch/pytorch#22192: with uneven inputs, each rank weighs all ranks by its own count."""
    check_norm(ctx, Shard(0, sizes=[3, 9]), own_count=bug)


@twins
def test_running_variance_is_biased(ctx, bug):
    """pytorch/pytorch#40600: a hand-written SyncBatchNorm stores the biased variance."""
    check_norm(ctx, Shard(0), unbiased=not bug)


@twins
def test_norm_leaves_out_other_ranks_experts(ctx, bug):
    """NVIDIA/Megatron-LM#5916: experts are taken for duplicates, and left out of the norm."""

    def clip(weights, largest):
        counted = weights if ctx.rank == 0 or not bug else []  # fault
        own = sum((w.grad.square().sum() for w in counted), weights[0].new_zeros(()))
        norm = kernels.all_reduce(own).sqrt()
        for weight in weights:
            weight.grad *= (largest / (norm + 1e-6)).clamp(max=1)
        return norm

    check_training(
        placed(ctx, nn.Linear(8, 6)),
        placed(ctx, nn.Linear(8, 12)),
        [data(ctx, 16, 8) for _ in range(3)],
        loss=squares,
        parallel_loss=lambda model, x: (kernels.gather(model(x), 1) - 1).square().mean(),
        optimizer=ADAMW,
        param_layouts=Shard(0),
        load=True,
        clip=0.1,
        parallel_clip=clip,
    )


@twins
def test_a_step_to_allocate_the_state_is_counted(ctx, bug):
    """NVIDIA/Megatron-LM#5976: a zero step that makes the state leaves the count at 1."""

    def prepared(weights):
        optimizer = AdamW(weights, lr=0, weight_decay=0.1)
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 1e-2
        for state in () if bug else optimizer.state.values():  # fault
            state["step"].zero_()
        return optimizer

    train(ctx, parallel_optimizer=prepared)


@twins
def test_step_count_is_not_saved(ctx, bug):
    """deepspeedai/DeepSpeed#4396: a checkpoint has the moments, but not the step."""

    def resume(model, optimizer):
        saved = copy.deepcopy(optimizer.state_dict())
        for state in saved["state"].values() if bug else ():  # fault
            state["step"] = torch.zeros(())
        (optimizer := ADAMW(model.parameters())).load_state_dict(saved)
        return model, optimizer

    train(ctx, resume=resume)


@twins
def test_only_the_first_ranks_state_is_saved(ctx, bug):
    """huggingface/transformers#23111: every rank loads rank 0's shard of the optimizer's state."""

    def resume(model, optimizer):
        for state in optimizer.state.values() if bug else ():  # fault
            dist.broadcast(state["exp_avg"], 0)
            dist.broadcast(state["exp_avg_sq"], 0)
        return model, optimizer

    check_training(
        placed(ctx, nn.Linear(8, 6)),
        placed(ctx, nn.Linear(8, 12)),
        [data(ctx, 16, 8) for _ in range(4)],
        loss=squares,
        parallel_loss=lambda model, x: (kernels.gather(model(x), 1) - 1).square().mean(),
        optimizer=ADAMW,
        param_layouts=Shard(0),
        load=True,
        resume=resume,
    )


@twins
def test_zero_decay_falls_back_to_the_default(ctx, bug):
    """verl-project/verl-SpeCo#91: `value or default` turns a weight decay of 0 into the default."""
    wanted = 0.0
    decay = (wanted or 0.01) if bug else wanted  # fault
    train(
        ctx,
        optimizer=partial(ADAMW, weight_decay=wanted),
        parallel_optimizer=partial(ADAMW, weight_decay=decay),
    )


@twins
def test_decay_after_the_step(ctx, bug):
    """bitsandbytes-foundation/bitsandbytes#2010: one backend decays the weight after its update."""

    class Backend(torch.optim.Adam):
        @torch.no_grad()
        def step(self):
            weights = self.param_groups[0]["params"]
            for weight in [] if bug else weights:
                weight *= 1 - 1e-2 * 0.1
            super().step()
            for weight in weights if bug else []:  # fault
                weight *= 1 - 1e-2 * 0.1

    train(ctx, parallel_optimizer=partial(Backend, lr=1e-2))


@twins
def test_reinitialised_stage_drops_its_gradients(ctx, bug):
    """NVIDIA-NeMo/Automodel#3530: setting a stage up anew between micro-batches clears them."""

    class Engine(Trainer):
        def __init__(self, model):
            self.model, self.optimizer = model, SGD(model.parameters(), lr=0.1)

        def backward(self, microbatches):
            losses = []
            for x in microbatches:
                if bug:
                    self.model.zero_grad()  # fault
                losses.append(squares(self.model, x))
                (losses[-1] / len(microbatches)).backward()
            average_gradients(self.model)
            return torch.stack(losses).mean().detach()

        def grads(self):
            return {name: weight.grad for name, weight in self.params().items()}

        def params(self):
            return dict(self.model.named_parameters())

        def step(self):
            self.optimizer.step()
            self.optimizer.zero_grad()
            return StepInfo()

    train(ctx, Engine, optimizer=partial(SGD, lr=0.1), accumulate=4)
