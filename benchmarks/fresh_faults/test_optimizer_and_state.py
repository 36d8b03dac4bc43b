"""Faults of optimizers, checkpoints, buffers and caches. Each docstring names its report."""

import copy
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fresh_parts import ADAMW, ROWS, batches, data, mlp, placed, regression, twins
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.checkpoint import checkpoint

from parcheck import OnRank, Partial, Select, Shard, check, check_training, kernels

TRAINING = {"loss": regression, "optimizer": ADAMW, "input_layouts": Shard(0)}


def orthogonalised(matrix):
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


@twins
def test_muon_orthogonalises_each_shard(ctx, bug):
    """deepspeedai/DeepSpeed#8437: Newton-Schulz runs on a rank's shard, not on the matrix."""

    def direction(momentum):
        if not isinstance(momentum, DTensor):
            return orthogonalised(momentum)
        update = orthogonalised(momentum.to_local() if bug else momentum.full_tensor())  # fault
        place = DTensor.from_local if bug else distribute_tensor
        return place(update, momentum.device_mesh, momentum.placements)

    class Muon(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {"lr": 0.05})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for weight in group["params"]:
                    momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                    momentum.lerp_(weight.grad, 0.05)
                    weight.add_(direction(momentum), alpha=-group["lr"])

    layers = nn.Linear(8, 12, bias=False), nn.Tanh(), nn.Linear(12, 6, bias=False)
    oracle = placed(ctx, nn.Sequential(*layers))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallel = parallelize_module(copy.deepcopy(oracle), ctx.mesh, plan)
    check_training(parallel, oracle, batches(ctx), loss=regression, optimizer=Muon)


@twins
def test_schedule_is_not_in_the_checkpoint(ctx, bug):
    """PolymathicAI/the_well#77: the scheduler is not saved, so a resumed run starts it anew."""
    schedule, run = partial(CosineAnnealingLR, T_max=8), {}

    def build_scheduler(optimizer):
        run["scheduler"] = schedule(optimizer)
        if saved := run.get("checkpoint"):
            optimizer.load_state_dict(saved["optimizer"])
            if "scheduler" in saved:
                run["scheduler"].load_state_dict(saved["scheduler"])
        return run["scheduler"]

    def resume(model, optimizer):
        saved = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}
        saved |= {} if bug else {"scheduler": run["scheduler"].state_dict()}  # fault
        run["checkpoint"] = copy.deepcopy(saved)
        (new := mlp(ctx)).load_state_dict(saved["model"])
        return DDP(new), ADAMW(new.parameters())

    oracle = mlp(ctx)
    options = {"scheduler": schedule, "parallel_scheduler": build_scheduler, "resume": resume}
    check_training(DDP(copy.deepcopy(oracle)), oracle, batches(ctx, 4), **TRAINING, **options)


@twins
def test_norm_weights_kept_in_sixteen_bits(ctx, bug):
    """vllm-project/speculators#668: with no float32 masters, norm weights round updates away."""

    def loss(model, batch):
        return F.mse_loss(model(batch[0]).float(), batch[1].float())

    oracle = placed(ctx, nn.Sequential(nn.RMSNorm(8, eps=1e-5), *mlp(ctx))).bfloat16().float()
    model = copy.deepcopy(oracle).to(torch.bfloat16 if bug else torch.float32)  # fault
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    check_training(
        fully_shard(model, mesh=ctx.mesh, mp_policy=policy),
        oracle,
        batches(ctx),
        loss=regression,
        parallel_loss=loss,
        optimizer=partial(ADAMW, lr=1e-3),
        input_layouts=Shard(0),
        compute_dtype=torch.bfloat16,
    )


class LayerWise(torch.optim.AdamW):
    """Each weight is updated by one rank, which then sends it to the others."""

    def __init__(self, weights):
        self.weights = list(weights)
        self.own = self.weights[dist.get_rank() :: dist.get_world_size()]
        super().__init__(self.own, lr=1e-2, weight_decay=0.1)

    def share_weights(self):
        for index, weight in enumerate(self.weights):
            dist.broadcast(weight.detach(), index % dist.get_world_size())

    def step(self):
        super().step()
        self.share_weights()

    def zero_grad(self, set_to_none=True):
        for weight in self.weights:
            weight.grad = None


@twins
def test_weights_not_gathered_after_loading(ctx, bug):
    """NVIDIA/Megatron-LM#6920: each rank restores its own weights, and the all-gather is lost."""

    def resume(model, optimizer):
        masters, state = copy.deepcopy((optimizer.own, optimizer.state_dict()))
        model = DDP(mlp(ctx))
        (optimizer := LayerWise(model.parameters())).load_state_dict(state)
        for weight, master in zip(optimizer.own, masters, strict=True):
            weight.detach().copy_(master.detach())
        if not bug:
            optimizer.share_weights()  # fault
        return model, optimizer

    oracle, options = mlp(ctx), TRAINING | {"parallel_optimizer": LayerWise, "resume": resume}
    check_training(DDP(copy.deepcopy(oracle)), oracle, batches(ctx, 4), **options)


@twins(world=4)
def test_replicated_heads_sent_to_the_wrong_slots(ctx, bug):
    """sgl-project/sglang#19086: a cache transfer ignores that two ranks hold each key head."""
    heads = 2
    copies = ctx.world // heads

    def transfer(keys, cache):
        pieces = [torch.empty_like(keys) for _ in range(ctx.world)] if ctx.rank == 0 else None
        dist.gather(keys.contiguous(), pieces, 0)
        for rank, piece in enumerate(pieces or ()):
            head = rank % heads if bug else rank // copies  # fault
            cache[head, : piece.size(1)] = piece[0]
        return cache

    def oracle(keys, cache):
        cache[:, : keys.size(1)] = keys
        return cache

    own_head = Select(lambda full: full[ctx.rank // copies][None])
    inputs = data(ctx, heads, 6, 8), torch.zeros(heads, 10, 8, device=ctx.device)
    check(transfer, oracle, inputs, input_layouts=(own_head, OnRank(0)), output_layouts=OnRank(0))


class CountingRouter(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 4, bias=False)
        self.register_buffer("tokens_per_expert", torch.zeros(4))

    def forward(self, x):
        shares = self.gate(x).sigmoid()
        self.tokens_per_expert += F.one_hot(shares.argmax(-1), 4).sum(0)  # fault
        return shares / shares.sum(-1, keepdim=True)


@twins
def test_recomputation_counts_tokens_twice(ctx, bug):
    """pytorch/torchtitan#1593: full recomputation adds to the experts' token counts again."""

    def finish(router):
        dist.all_reduce(router.gate.weight.grad)
        router.tokens_per_expert /= 1 if bug else 2  # fault

    oracle = placed(ctx, CountingRouter())
    check(
        copy.deepcopy(oracle),
        oracle,
        ctx.randn(24, 8),
        parallel_call=partial(checkpoint, use_reentrant=False),
        after_backward=finish,
        param_layouts={"tokens_per_expert": Partial()},
        **ROWS,
    )


class CalibratedLinear(nn.Linear):
    """Records the two levels of scale that a block quantiser needs."""

    def __init__(self, rows):
        super().__init__(16, rows, bias=False)
        self.register_buffer("block_amax", torch.zeros(rows, 4))
        self.register_buffer("global_amax", torch.zeros(()))

    def forward(self, x):
        self.block_amax.copy_(self.weight.detach().unflatten(1, (4, 4)).abs().amax(-1))
        self.global_amax.copy_(self.block_amax.max())
        return super().forward(x)


@twins
def test_global_scale_of_one_shard(ctx, bug):
    """NVIDIA/Model-Optimizer#1553: calibration takes the global amax from this rank's blocks."""

    def calibrate(layer, x):
        y = layer(x)
        if not bug:
            dist.all_reduce(layer.global_amax, dist.ReduceOp.MAX)  # fault
        return kernels.gather(y, 1)

    check(
        placed(ctx, CalibratedLinear(6)),
        placed(ctx, CalibratedLinear(12)),
        data(ctx, 10, 16),
        parallel_call=calibrate,
        param_layouts={"weight": Shard(0), "block_amax": Shard(0)},
        load=True,
        backward=False,
    )


class Rotary(nn.Module):
    def __init__(self, rank=0, bug=False):
        super().__init__()
        self.rank, self.bug = rank, bug
        self.register_buffer("inv_freq", 10000 ** -(torch.arange(8) / 8), persistent=False)

    def forward(self, x):
        at = torch.arange(x.size(1), device=x.device) + self.rank * x.size(1)
        frequencies = self.inv_freq.to(x.dtype) if self.bug else self.inv_freq  # fault
        phase = at[:, None].float() * frequencies
        cos, sin, (a, b) = phase.cos().to(x.dtype), phase.sin().to(x.dtype), x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


@twins(dtype="bfloat16")
def test_rotary_frequencies_in_sixteen_bits(ctx, bug):
    """Modalities/modalities#462: the frequencies are cast to bfloat16 before they are scaled."""
    parallel, oracle = Rotary(ctx.rank, bug).to(ctx.device), Rotary().to(ctx.device)
    check(parallel, oracle, ctx.randn(2, 512, 16), input_layouts=Shard(1), output_layouts=Shard(1))
