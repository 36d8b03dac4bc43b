"""Faults of optimizers, checkpoints, buffers and caches. Each docstring names its report."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fresh_parts import ADAMW, ROWS, TRAINING, batches, data, mlp, positions, twins
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.lr_scheduler import LambdaLR

from parcheck import OnRank, Select, Shard, check, check_training, kernels


def adamw_update(weight, state, step, lr):
    if "exp_avg" not in state:
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
    state["exp_avg"].lerp_(weight.grad, 0.1)
    state["exp_avg_sq"].lerp_(weight.grad.square(), 0.001)
    spread = (state["exp_avg_sq"] / (1 - 0.999**step)).sqrt() + 1e-8
    weight.mul_(1 - lr * 0.1).addcdiv_(state["exp_avg"], spread, value=-lr / (1 - 0.9**step))


@twins
def test_one_step_count_for_all_parameters(ctx, bug):
    """deepspeedai/DeepSpeed#8471: the last active parameter's count corrects all the others."""

    class Fused(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {"lr": 1e-2})

        @torch.no_grad()
        def step(self):
            (group,) = self.param_groups
            active = [weight for weight in group["params"] if weight.grad is not None]
            for weight in active[-1:] if bug else active:  # fault
                self.state[weight]["step"] = self.state[weight].get("step", 0) + 1
            for weight in active:
                step = self.state[active[-1] if bug else weight]["step"]  # fault
                adamw_update(weight, self.state[weight], step, group["lr"])

    def loss(model, batch):
        x, target, biased = batch
        out = F.linear(model[:2](x), model[2].weight, model[2].bias if biased.all() else None)
        return F.mse_loss(out, target)

    def reduce(model):
        for weight in model.parameters():
            if weight.grad is not None:
                dist.all_reduce(weight.grad.div_(ctx.world))

    steps = [(*batch, positions(ctx, 16) * 0 + n != 2) for n, batch in enumerate(batches(ctx, 4))]
    oracle, options = mlp(ctx), {"loss": loss, "parallel_optimizer": Fused}
    check_training(
        copy.deepcopy(oracle), oracle, steps, after_backward=reduce, **TRAINING | options
    )


@twins
def test_moments_saved_from_padded_offsets(ctx, bug):
    """NVIDIA/Megatron-LM#5077: offsets count the buckets' padding, which has been stripped."""

    def saved_moments(weights, optimizer, key):
        packed = torch.cat([optimizer.state[weight][key].flatten() for weight in weights])
        start, moments = 0, []
        for bucket in (weights[:2], weights[2:]):
            for weight in bucket:
                part = packed[start : start + weight.numel()]
                moments.append(F.pad(part, (0, weight.numel() - len(part))).view_as(weight).clone())
                start += weight.numel()
            start += -start % (8 * ctx.world) if bug else 0  # fault
        return moments

    def resume(model, optimizer):
        state = copy.deepcopy(optimizer.state_dict())
        for key in ("exp_avg", "exp_avg_sq"):
            for n, moment in enumerate(saved_moments(list(model.parameters()), optimizer, key)):
                state["state"][n][key] = moment
        new = DDP(copy.deepcopy(model.module))
        (optimizer := ADAMW(new.parameters())).load_state_dict(state)
        return new, optimizer

    oracle = mlp(ctx)
    check_training(DDP(copy.deepcopy(oracle)), oracle, batches(ctx, 4), resume=resume, **TRAINING)


@twins
def test_step_count_read_from_a_rank_with_an_empty_group(ctx, bug):
    """NVIDIA/TransformerEngine#3318: an empty group's count never moves, and is then loaded."""

    class Zero(torch.optim.Optimizer):
        """Rank 0 owns the matrices, and rank 1 the biases."""

        def __init__(self, weights):
            self.weights = list(weights)
            own = [weight for weight in self.weights if 2 - weight.ndim == ctx.rank]
            groups = [{"params": [each for each in own if each.ndim == ndim]} for ndim in (2, 1)]
            super().__init__(groups, {"lr": 1e-2, "step": 0})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                if bug and not group["params"]:  # fault
                    continue
                group["step"] += 1
                for weight in group["params"]:
                    adamw_update(weight, self.state[weight], group["step"], group["lr"])
            for weight in self.weights:
                dist.broadcast(weight, 2 - weight.ndim)

        def zero_grad(self, set_to_none=True):
            for weight in self.weights:
                weight.grad = None

    def resume(model, optimizer):
        state = copy.deepcopy(optimizer.state_dict())
        steps = [group["step"] for group in state["param_groups"]]
        dist.broadcast_object_list(steps, 0)  # Only rank 0 writes what is not a tensor.
        for group, step in zip(state["param_groups"], steps, strict=True):
            group["step"] = step
        new = DDP(copy.deepcopy(model.module))
        (optimizer := Zero(new.parameters())).load_state_dict(state)
        return new, optimizer

    oracle, options = mlp(ctx), TRAINING | {"parallel_optimizer": Zero, "resume": resume}
    check_training(DDP(copy.deepcopy(oracle)), oracle, batches(ctx, 4), **options)


@twins(world=4)
def test_schedule_sized_by_the_unsharded_loader(ctx, bug):
    """huggingface/diffusers#8312: the steps are counted before the loader is sharded."""
    samples, batch_size = 96, 4

    def linear_decay(optimizer, steps):
        return LambdaLR(optimizer, lambda step: max(0, 1 - step / steps))

    def schedule(optimizer):
        steps = samples // batch_size // (1 if bug else ctx.world)  # fault
        return linear_decay(optimizer, steps)

    model = fully_shard(copy.deepcopy(oracle := mlp(ctx)), mesh=ctx.mesh)
    options = TRAINING | {"scheduler": lambda optimizer: linear_decay(optimizer, samples // 16)}
    check_training(model, oracle, batches(ctx), parallel_scheduler=schedule, **options)


class Codebook(nn.Module):
    """Replaces each code that no vector chose by one of the vectors that fit worst."""

    def __init__(self, distributed=False, gather=False):
        super().__init__()
        self.distributed, self.gather = distributed, gather
        codes = torch.linspace(-30, 30, 64).sin().view(8, 8)
        self.register_buffer("codes", codes * torch.tensor([1, 1, 9, 1, 1, 9, 9, 1])[:, None])

    def forward(self, x):
        errors, chosen = (x[:, None] - self.codes).square().sum(-1).min(-1)
        out, counts = self.codes[chosen], chosen.bincount(minlength=len(self.codes))
        if self.distributed:
            dist.all_reduce(counts)
        if self.gather:
            x, errors = kernels.gather(x, 0), kernels.gather(errors, 0)  # fault
        dead = (counts == 0).nonzero()[:, 0]
        self.codes[dead] = x[errors.topk(len(dead)).indices]  # fault
        return out


@twins
def test_dead_codes_revived_from_the_local_batch(ctx, bug):
    """lucidrains/vector-quantize-pytorch#17: each rank replaces dead codes by its own vectors."""
    pair = Codebook(distributed=True, gather=not bug).to(ctx.device), Codebook().to(ctx.device)
    check(*pair, data(ctx, 32, 8), **ROWS)


@twins(dtype="bfloat16")
def test_decode_writes_one_slot_too_far(ctx, bug):
    """microsoft/onnxruntime-genai#2354: the past length includes the token being decoded."""
    length = 10  # Of the sequence, with the new token.

    def decode(q, k, v, keys, values, past):
        keys[:, :, past : past + 1], values[:, :, past : past + 1] = k, v
        return F.scaled_dot_product_attention(q, keys[:, :, : past + 1], values[:, :, : past + 1])

    def parallel(*tensors):
        heads = decode(*tensors, past=length if bug else length - 1)  # fault
        return kernels.gather(heads, 1)

    def oracle(*tensors):
        return decode(*tensors, past=length - 1)

    inputs = tuple(data(ctx, 2, 4, tokens, 8) for tokens in (1, 1, 1, 16, 16))
    check(parallel, oracle, inputs, input_layouts=Shard(1))


@twins(world=4)
def test_only_the_first_producer_sends_its_head(ctx, bug):
    """vllm-project/vllm#52516: a rank with a replicated head is taken to hold the whole cache."""
    replicas = ctx.world // 2

    def parallel(q, cache):
        senders = [0] if bug else list(range(0, ctx.world, replicas))  # fault
        consumer = ctx.world - 1
        if ctx.rank in senders:
            dist.send(cache.contiguous(), consumer)
        if ctx.rank != consumer:
            return None
        whole = cache.new_zeros(2, *cache.shape[1:])
        for sender in senders:
            dist.recv(whole[sender // replicas][None], sender)
        return oracle(q, whole)

    def oracle(q, cache):
        return F.scaled_dot_product_attention(q, *cache.chunk(2, -1))

    head = Select(lambda full: full[ctx.rank // replicas][None])
    inputs = data(ctx, 2, 3, 8), data(ctx, 2, 12, 16)
    check(parallel, oracle, inputs, input_layouts=(None, head), output_layouts=OnRank(-1))
