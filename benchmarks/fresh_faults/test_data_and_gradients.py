"""Faults of data parallelism, sharded gradients and clipping. Each docstring names its report."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fresh_parts import SGD, TRAINING, Engine, batches, data, mlp, positions, regression, twins
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from parcheck import StepInfo, check_training, kernels

PLAIN = TRAINING | {"optimizer": SGD}


@twins
def test_sparse_labels_counted_on_each_rank(ctx, bug):
    """NVIDIA-BioNeMo/KERMT#21: each task's loss is divided by this rank's count of its labels."""

    def task_sums(model, batch):
        x, target, mask = batch
        return ((model(x) - target).square() * mask).sum(0), mask.sum(0)

    def loss(model, batch):
        sums, counts = task_sums(model, batch)
        return (sums / counts.clamp(min=1)).mean()

    def parallel_loss(model, batch):
        sums, counts = task_sums(model, batch)
        counts = counts if bug else kernels.all_reduce(counts) / ctx.world  # fault
        return (sums / counts.clamp(min=1)).mean()

    labelled = [(*batch, (data(ctx, 16, 6) > 0).to(ctx.dtype)) for batch in batches(ctx)]
    oracle, options = mlp(ctx), TRAINING | {"loss": loss, "parallel_loss": parallel_loss}
    check_training(DDP(copy.deepcopy(oracle)), oracle, labelled, **options)


@twins(world=4)
def test_negatives_from_one_rank_only(ctx, bug):
    """vturrisi/solo-learn#229: the contrastive loss never gathers the other ranks' predictions."""

    def nnclr(neighbours, predictions, first):
        logits = F.normalize(neighbours) @ F.normalize(predictions).T / 0.2
        return F.cross_entropy(logits, positions(ctx, len(logits), first))

    def loss(model, batch):
        return nnclr(batch[1], model(batch[0]), 0)

    def parallel_loss(model, batch):
        own = model(batch[0])
        predictions = own if bug else kernels.all_gather(own, 0)  # fault
        return nnclr(batch[1], predictions, 0 if bug else ctx.rank * len(own))

    oracle, options = mlp(ctx), TRAINING | {"loss": loss, "parallel_loss": parallel_loss}
    check_training(DDP(copy.deepcopy(oracle)), oracle, batches(ctx), **options)


@twins
def test_embeddings_summed_and_not_gathered(ctx, bug):
    """lightly-ai/lightly#979: VICReg all-reduces the embeddings where it should gather them."""

    def regulariser(z):
        variance = F.relu(1 - (z.var(0) + 1e-4).sqrt()).mean()
        return 25 * variance + z.T.cov().triu(1).square().sum() * 2 / z.size(1)

    def loss(model, batch):
        z = model(batch[0])
        return 25 * F.mse_loss(z, batch[1]) + regulariser(z)

    def parallel_loss(model, batch):
        z = model(batch[0])
        everyone = kernels.all_reduce(z) if bug else kernels.all_gather(z, 0)  # fault
        return 25 * F.mse_loss(z, batch[1]) + regulariser(everyone)

    oracle, options = mlp(ctx), PLAIN | {"loss": loss, "parallel_loss": parallel_loss}
    options["optimizer"] = lambda weights: SGD(weights, lr=0.01)
    check_training(DDP(copy.deepcopy(oracle)), oracle, batches(ctx), **options)


@twins
def test_bucket_rescaled_while_it_is_reduced(ctx, bug):
    """OpenNMT/OpenNMT-py#2295: the gradients' all-reduce is asynchronous, and never waited for."""

    def reduce_and_rescale(model):
        grads = [weight.grad for weight in model.parameters()]
        bucket = torch.cat([grad.flatten() for grad in grads])
        dist.all_reduce(bucket, async_op=bug)  # fault
        bucket.div_(ctx.world)
        for grad, part in zip(grads, bucket.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(part.view_as(grad))

    oracle, options = mlp(ctx), TRAINING | {"after_backward": reduce_and_rescale}
    check_training(copy.deepcopy(oracle), oracle, batches(ctx), **options)


@twins
def test_buffer_added_to_itself_in_a_group_of_one(ctx, bug):
    """NVIDIA/Megatron-LM#6660: with nothing to reduce, the accumulator is added to itself."""

    class Sharded(Engine):
        """The last layer stands for experts, whose data-parallel group is this rank alone."""

        def backward(self, microbatches):
            weights, total = self.params(), 0
            kept = {name: torch.zeros_like(weight) for name, weight in weights.items()}
            for x, target in microbatches:
                hidden = kernels.all_gather(self.model[:2](x), 0)
                out = kernels.all_to_all(self.model[2](hidden), 0, 1)
                (loss := F.mse_loss(out, target) / len(microbatches)).backward()
                total += loss.detach()
                for name, weight in weights.items():
                    alone = name.startswith("2.")
                    bucket = kept[name] if alone and bug else torch.zeros_like(weight)  # fault
                    bucket += weight.grad / ctx.world
                    if not alone:
                        dist.all_reduce(bucket)
                    kept[name] += bucket
                    weight.grad = None
            for name, weight in weights.items():
                weight.grad = kept[name]
            return total

    model = copy.deepcopy(oracle := mlp(ctx))
    for name, weight in oracle[2].named_parameters():
        setattr(model[2], name, nn.Parameter(weight.detach().chunk(ctx.world)[ctx.rank].clone()))
    check_training(Sharded(model), oracle, batches(ctx), accumulate=4, **PLAIN)


@twins
def test_fused_weight_gradient_overwrites(ctx, bug):
    """NVIDIA/Megatron-LM#6357: a flag set for all strategies makes micro-batches overwrite."""

    class FusedLinear(torch.autograd.Function):
        @staticmethod
        def forward(saved, x, weight):
            saved.x, saved.weight = x, weight
            return x @ weight.T

        @staticmethod
        def backward(saved, grad):
            weight = saved.weight
            weight.main_grad.addmm_(grad.T, saved.x, beta=0 if weight.overwrite else 1)  # fault
            return grad @ weight, None

    def parallel_loss(model, batch):
        hidden = (FusedLinear.apply(batch[0], model[0].weight) + model[0].bias).tanh()
        return F.mse_loss(FusedLinear.apply(hidden, model[2].weight) + model[2].bias, batch[1])

    def finish(model):
        for weight in model.parameters():
            if weight.ndim == 2:
                weight.grad = weight.main_grad.clone()
                weight.main_grad.zero_()
            dist.all_reduce(weight.grad)
            weight.grad /= ctx.world

    model = copy.deepcopy(oracle := mlp(ctx))
    for weight in (model[0].weight, model[2].weight):
        weight.main_grad, weight.overwrite = torch.zeros_like(weight), bug  # fault
    options = TRAINING | {"parallel_loss": parallel_loss, "after_backward": finish}
    check_training(model, oracle, batches(ctx), accumulate=2, **options)


@twins
def test_clipping_ignores_the_loss_scale(ctx, bug):
    """NVIDIA/apex#1512: the gradients are clipped while they still carry the loss scale."""

    class Scaled(Engine):
        scale = 1024

        def backward(self, microbatches):
            loss = regression(self.model, *microbatches)
            (loss * self.scale).backward()
            for weight in self.model.parameters():
                dist.all_reduce(weight.grad.div_(ctx.world))
            return loss.detach()

        def grads(self):
            return {name: grad / self.scale for name, grad in super().grads().items()}

        def step(self):
            grads = list(super().grads().values())
            norm = nn.utils.get_total_norm(grads) / (1 if bug else self.scale)  # fault
            for grad in grads:
                grad.mul_((0.1 / (norm + 1e-6)).clamp(max=1) / self.scale)
            super().step()
            return StepInfo(norm.item())

    oracle = mlp(ctx)
    check_training(Scaled(copy.deepcopy(oracle)), oracle, batches(ctx), clip=0.1, **PLAIN)


@twins(world=3)
def test_clipped_before_the_ranks_agree(ctx, bug):
    """determined-ai/determined#602: clipping runs before the gradients' communication is done."""

    class Horovod(Engine):
        def backward(self, microbatches):
            (loss := regression(self.model, *microbatches)).backward()
            self.pending = {name: grad / ctx.world for name, grad in super().grads().items()}
            self.handles = [dist.all_reduce(each, async_op=True) for each in self.pending.values()]
            return loss.detach()

        def grads(self):
            for handle in self.handles:
                handle.wait()
            return self.pending

        def synchronize(self):
            for name, grad in self.grads().items():
                self.model.get_parameter(name).grad.copy_(grad)
            self.pending = {}

        def step(self):
            if not bug:
                self.synchronize()  # fault
            norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
            self.synchronize()
            super().step()
            return StepInfo(norm.item())

    oracle, rows = mlp(ctx), [(x[:15], target[:15]) for x, target in batches(ctx)]
    check_training(Horovod(copy.deepcopy(oracle)), oracle, rows, clip=0.1, **PLAIN)


@twins
def test_optimizer_built_after_a_forward_pass(ctx, bug):
    """pytorch/pytorch#149205: after a forward pass, FSDP2's root lists its unsharded weights."""
    model = copy.deepcopy(oracle := mlp(ctx))
    fully_shard(model[0], mesh=ctx.mesh)
    fully_shard(model, mesh=ctx.mesh)
    with torch.no_grad():
        model(data(ctx, 4, 8))
    if not bug:
        model.reshard()  # fault
    optimizer = SGD(model.parameters(), foreach=False)
    check_training(model, oracle, batches(ctx), parallel_optimizer=lambda _: optimizer, **PLAIN)
