"""Faults of tensor and expert parallelism. Each docstring names its report."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fresh_parts import ROWS, data, placed, positions, twins
from torch import nn

from parcheck import Shard, check, kernels
from parcheck.catalogue.parts import sum_gradients


class Mlp(nn.Module):
    def __init__(self, hidden=24):
        super().__init__()
        self.up, self.down = nn.Linear(16, hidden), nn.Linear(hidden, 16, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.up(x)))


SPLIT = {"*up.*": Shard(0), "*down.weight": Shard(1)}


@twins
def test_two_shot_all_reduce(ctx, bug):
    """NVIDIA/FasterTransformer#672: the gathering half indexes wrongly on all but rank 0."""

    def parallel(x, weight):
        own = kernels.reduce_scatter(x @ weight, 0)
        chunks = kernels.all_gather(own, 0).chunk(ctx.world)
        start = ctx.rank if bug else 0  # fault
        return torch.cat([chunks[(start + n) % ctx.world] for n in range(ctx.world)])

    inputs = data(ctx, 12, 16), data(ctx, 16, 8)
    check(parallel, torch.matmul, inputs, input_layouts=(Shard(1), Shard(0)))


class Layer(nn.Module):
    def __init__(self, finish=lambda y: y):
        super().__init__()
        self.mlp, self.norm, self.finish = Mlp(), nn.RMSNorm(16, eps=1e-5), finish

    def forward(self, x):
        branch = self.finish(self.mlp(x))  # fault
        return self.norm(x + branch)


@twins
def test_whole_mlp_is_reduced(ctx, bug):
    """lightseekorg/tokenspeed#80: the MLP was never sharded, but the next norm all-reduces it."""
    finish = kernels.all_reduce if bug else torch.clone
    parallel, oracle = (nn.Sequential(Layer(f), Layer(f)) for f in (finish, torch.clone))
    check(placed(ctx, parallel), placed(ctx, oracle), data(ctx, 12, 16), load=True, backward=False)


def log_probabilities(logits):
    largest = logits.detach().amax(-1, keepdim=True)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    shifted = logits - largest
    total = kernels.copy(kernels.all_reduce(shifted.exp().sum(-1, keepdim=True)))
    return shifted - total.log()


def at_labels(values, labels, first):
    own = (labels >= first) & (labels < first + values.size(-1))
    return values.gather(-1, ((labels - first) * own)[:, None])[:, 0] * own


@twins
def test_label_smoothing(ctx, bug):
    """NVIDIA/Megatron-LM#7464: the smoothing term is the mean over this rank's vocabulary."""

    def parallel(logits, labels):
        logp = log_probabilities(logits)
        picked = kernels.all_reduce(at_labels(logp, labels, 12 * ctx.rank))
        mean = logp.mean(-1)
        mean = mean if bug else kernels.all_reduce(mean) / ctx.world  # fault
        return -0.9 * picked - 0.1 * mean

    def oracle(logits, labels):
        return F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)

    check(
        parallel,
        oracle,
        (ctx.randn(16, 24), ctx.randint(24, (16,))),
        input_layouts=(Shard(1), None),
    )


@twins
def test_gathered_logits_in_a_parallel_loss(ctx, bug):
    """NVIDIA/Megatron-LM#7452: gathered logits go into the vocabulary-parallel loss."""

    def parallel(logits, labels):
        logits = kernels.gather(logits, 1) if bug else logits  # fault
        logp = log_probabilities(logits)
        return -kernels.all_reduce(at_labels(logp, labels, logits.size(-1) * ctx.rank))

    def oracle(logits, labels):
        return F.cross_entropy(logits, labels, reduction="none")

    check(
        parallel,
        oracle,
        (ctx.randn(16, 24), ctx.randint(24, (16,))),
        input_layouts=(Shard(1), None),
    )


@twins
def test_log_probabilities_without_remote_gradients(ctx, bug):
    """modelscope/ms-swift#9947: the normaliser's gradient reaches only the label's own shard."""

    def parallel(logits, labels):
        total = kernels.all_reduce(logits.exp().sum(-1, keepdim=True))
        total = total if bug else kernels.copy(total)  # fault
        return kernels.all_reduce(at_labels(logits - total.log(), labels, 12 * ctx.rank))

    def oracle(logits, labels):
        return logits.log_softmax(-1).gather(-1, labels[:, None])[:, 0]

    check(
        parallel,
        oracle,
        (ctx.randn(16, 24), ctx.randint(24, (16,))),
        input_layouts=(Shard(1), None),
    )


class NormedQuery(nn.Module):
    def __init__(self, width, reduce=lambda squares: squares):
        super().__init__()
        self.query, self.reduce = nn.Linear(16, width), reduce

    def forward(self, x):
        q = self.query(x)
        squares = self.reduce(q.square().mean(-1, keepdim=True))  # fault
        return q * squares.rsqrt()


@twins
def test_query_norm_across_heads(ctx, bug):
    """EleutherAI/gpt-neox#1424: a norm across all heads sees only this rank's heads."""
    reduce = torch.clone if bug else lambda s: kernels.copy(kernels.all_reduce(s)) / ctx.world
    pair = placed(ctx, NormedQuery(12, reduce)), placed(ctx, NormedQuery(24))
    check(*pair, data(ctx, 10, 16), output_layouts=Shard(1), param_layouts=Shard(0), load=True)


@twins
def test_sum_of_squares_taken_for_their_mean(ctx, bug):
    """tenstorrent/tt-mlir#8798: each device sends a sum of squares where a mean is expected."""

    def parallel(x):
        statistic = x.square().sum(-1, keepdim=True) / (1 if bug else x.size(-1))  # fault
        mean = kernels.all_gather(statistic, 1).mean(-1, keepdim=True)
        return x * (mean + 1e-6).rsqrt()

    layouts = {"input_layouts": Shard(1), "output_layouts": Shard(1)}
    check(parallel, lambda x: F.rms_norm(x, [24], eps=1e-6), ctx.randn(10, 24), **layouts)


@twins
def test_alibi_slopes_of_the_first_heads(ctx, bug):
    """bigscience-workshop/Megatron-DeepSpeed#227: every rank takes the first heads' slopes."""
    bias = 0.5 ** (1.0 + positions(ctx, 4))[:, None, None] * positions(ctx, 10)

    def parallel(q, k, v):
        first = 0 if bug else 2 * ctx.rank  # fault
        return (q @ k.mT / 3 + bias[first : first + 2]).softmax(-1) @ v

    def oracle(q, k, v):
        return (q @ k.mT / 3 + bias).softmax(-1) @ v

    check(parallel, oracle, [ctx.randn(4, 10, 8) for _ in "qkv"], **ROWS)


class Moe(nn.Module):
    """Dense routing, so that no rounding tips a choice."""

    def __init__(self, experts=4, hidden=24):
        super().__init__()
        self.router, self.shared = nn.Linear(16, 4, bias=False), Mlp(hidden)
        self.experts = nn.Parameter(torch.randn(experts, 16, 16) / 4)

    def routed(self, x, first=0):
        shares = self.router(x).softmax(-1)[:, first : first + len(self.experts)]
        return torch.einsum("te,tc,ecd->td", shares, x, self.experts)

    def forward(self, x):
        return 2.5 * self.routed(x) + self.shared(x)


def check_moe(ctx, forward, sizes, param_layouts, **options):
    pair = placed(ctx, Moe(*sizes)), placed(ctx, Moe())
    options |= {"param_layouts": param_layouts, "load": True, "backward": False}
    check(*pair, data(ctx, 12, 16), parallel_call=forward, **options)


@twins
def test_shared_expert_on_different_tokens(ctx, bug):
    """vllm-project/vllm#37856: a tensor-parallel shared expert is given each rank's own tokens."""

    def forward(moe, x):
        tokens = x if bug else kernels.all_gather(x, 0)  # fault
        shared = kernels.all_reduce(moe.shared(tokens))
        return 2.5 * moe.routed(x) + (shared if bug else shared.chunk(ctx.world)[ctx.rank])

    check_moe(ctx, forward, (4, 12), SPLIT, **ROWS)


@twins
def test_shared_expert_makes_up_for_a_factor_that_never_comes(ctx, bug):
    """sgl-project/sglang#28237: it is weighted 1/2.5, though the later factor of 2.5 is skipped."""

    def forward(moe, x):
        weight = 1 / 2.5 if bug else 1.0  # fault
        return kernels.all_reduce(2.5 * moe.routed(x, 2 * ctx.rank)) + weight * moe.shared(x)

    check_moe(ctx, forward, (2, 24), {"experts": Shard(0)})


@twins
def test_shared_expert_counted_on_every_rank(ctx, bug):
    """sgl-project/sglang#26845: a replicated shared expert goes into the experts' all-reduce."""

    def forward(moe, x):
        shared = moe.shared(x) / (1 if bug else ctx.world)  # fault
        return kernels.all_reduce(2.5 * moe.routed(x, 2 * ctx.rank) + shared)

    check_moe(ctx, forward, (2, 24), {"experts": Shard(0)})


@twins
def test_shared_expert_left_partial(ctx, bug):
    """vllm-project/tpu-inference#3435: the routed experts are reduced, but not the shared."""

    def forward(moe, x):
        routed, shared = kernels.all_reduce(2.5 * moe.routed(x, 2 * ctx.rank)), moe.shared(x)
        return routed + (shared if bug else kernels.all_reduce(shared))  # fault

    check_moe(ctx, forward, (2, 12), SPLIT | {"experts": Shard(0)})


class Attach(torch.autograd.Function):
    forward = staticmethod(lambda saved, shares, loss: shares.clone())
    backward = staticmethod(lambda saved, grad: (grad, grad.new_ones(())))


class Router(nn.Linear):
    keeps = True

    def forward(self, x):
        shares = super().forward(x).softmax(-1)
        attached = Attach.apply(shares, 0.3 * shares.square().sum())
        return attached if self.keeps else shares  # fault


@twins
def test_auxiliary_loss_is_dropped(ctx, bug):
    """NVIDIA-NeMo/Automodel#1412: what attaches the auxiliary loss is called, and thrown away."""
    parallel = copy.deepcopy(oracle := placed(ctx, Router(16, 4)))
    parallel.keeps = not bug
    check(parallel, oracle, data(ctx, 12, 16), after_backward=sum_gradients, **ROWS)


class Lora(nn.Module):
    def __init__(self, width, scatter=lambda y: y):
        super().__init__()
        self.a, self.b = nn.Linear(width, 4, bias=False), nn.Linear(4, 16, bias=False)
        self.scatter = scatter

    def forward(self, x):
        return self.b(self.scatter(self.a(x)))


@twins
def test_replicated_lora_factor(ctx, bug):
    """modelscope/mcore-bridge#173: under sequence parallelism its gradient is never summed."""
    check(
        placed(ctx, Lora(12, lambda y: kernels.reduce_scatter(y, 0))),
        placed(ctx, Lora(24)),
        ctx.randn(12, 24),
        input_layouts=Shard(1),
        output_layouts=Shard(0),
        param_layouts={"a.weight": Shard(1)},
        load=True,
        after_backward=None if bug else lambda lora: sum_gradients(lora.b),
    )
