"""Faults of tensor and sequence parallelism. Each docstring names its report."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fresh_parts import data, placed, positions, twins
from torch import nn

from parcheck import Packed, Replicate, Shard, check, kernels


class GatedMlp(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.gate_up = nn.Linear(16, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, 16, bias=False)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class ParallelGatedMlp(GatedMlp):
    def forward(self, x):
        return kernels.all_reduce(super().forward(kernels.copy(x)))


@twins
def test_merged_loader_defaults_to_rank_zero(ctx, bug):
    """vllm-project/vllm-gguf-plugin#103: no caller passes `tp_rank`, so all load shard 0."""

    def load_merged(weight, loaded, **kwargs):
        rank = kwargs.get("tp_rank", 0) if bug else dist.get_rank()  # fault
        for part, whole in zip(weight.chunk(2), loaded.chunk(2), strict=True):
            part.copy_(whole.narrow(0, rank * len(part), len(part)))

    oracle, parallel = placed(ctx, GatedMlp(24)), placed(ctx, ParallelGatedMlp(12))
    with torch.no_grad():
        load_merged(parallel.gate_up.weight, oracle.gate_up.weight)
        parallel.down.weight.copy_(oracle.down.weight.chunk(ctx.world, 1)[ctx.rank])
    layouts = {"gate_up.weight": Packed(0, 2), "down.weight": Shard(1)}
    check(parallel, oracle, data(ctx, 10, 16), param_layouts=layouts, backward=False)


@twins(world=4, dtype="bfloat16")
def test_blocks_left_over_by_the_split(ctx, bug):
    """sgl-project/sglang#9433: sharding in whole blocks never loads the last rows."""
    block = 4

    def padded_shard(weight):
        blocks = len(weight) // block
        own = blocks // ctx.world if bug else math.ceil(blocks / ctx.world)  # fault
        rows = weight[ctx.rank * own * block : (ctx.rank + 1) * own * block]
        return F.pad(rows, (0, 0, 0, 24 - len(rows)))

    def expert(x, up, down):
        return F.silu(x @ up.T) @ down

    def parallel(x, up, down):
        return kernels.all_reduce(expert(x, padded_shard(up), padded_shard(down)))

    check(parallel, expert, (data(ctx, 10, 16), data(ctx, 88, 16) / 4, data(ctx, 88, 16) / 8))


class GatedNorm(nn.Module):
    def __init__(self, width, group_size):
        super().__init__()
        self.weight, self.group_size = nn.Parameter(torch.ones(width)), group_size

    def forward(self, y, gate):
        groups = (y * F.silu(gate)).unflatten(-1, (-1, self.group_size))
        groups = groups * (groups.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        return groups.flatten(-2) * self.weight


class Mixer(nn.Module):
    def __init__(self, inner, groups, world=1, bug=False):
        super().__init__()
        self.inner, self.groups, self.world = inner // world, groups // world, world
        self.value, self.gate = nn.Linear(16, self.inner), nn.Linear(16, self.inner)
        self.norm = GatedNorm(self.inner, self.inner // (groups if bug else self.groups))  # fault
        self.out = nn.Linear(self.inner, 16, bias=False)

    def forward(self, x):
        x = kernels.copy(x) if self.world > 1 else x
        y = self.out(self.norm(self.value(x), self.gate(x)))
        return kernels.all_reduce(y) if self.world > 1 else y


@twins
def test_norm_groups_counted_before_the_split(ctx, bug):
    """state-spaces/mamba#951: the local width is divided by the global number of groups."""
    parallel, oracle = placed(ctx, Mixer(32, 4, ctx.world, bug)), placed(ctx, Mixer(32, 4))
    layouts = {"out.weight": Shard(1), "*": Shard(0)}
    check(parallel, oracle, ctx.randn(10, 16), param_layouts=layouts, load=True)


@twins
def test_fused_loss_returns_a_partial_gradient(ctx, bug):
    """apple/ml-cross-entropy#42: the hidden states' gradient covers one vocabulary shard."""

    class LinearCrossEntropy(torch.autograd.Function):
        @staticmethod
        def forward(saved, hidden, weight, labels):
            logits = hidden @ weight.T
            lse = kernels.gather(logits.logsumexp(-1, keepdim=True), 1).logsumexp(-1)
            hot = labels[:, None] == positions(ctx, len(weight), ctx.rank * len(weight))
            picked = (logits * hot).sum(-1)
            dist.all_reduce(picked)
            saved.save_for_backward(hidden, weight, (logits - lse[:, None]).exp() - hot.to(logits))
            return lse - picked

        @staticmethod
        def backward(saved, grad):
            hidden, weight, slope = saved.saved_tensors
            grad_logits = grad[:, None] * slope
            grad_hidden = grad_logits @ weight
            if not bug:
                dist.all_reduce(grad_hidden)  # fault
            return grad_hidden, grad_logits.T @ hidden, None

    def oracle(hidden, weight, labels):
        return F.cross_entropy(hidden @ weight.T, labels, reduction="none")

    inputs = ctx.randn(12, 8), ctx.randn(20, 8), ctx.randint(20, (12,))
    check(LinearCrossEntropy.apply, oracle, inputs, input_layouts=(None, Shard(0), None))


@twins
def test_padding_wins_the_argmax(ctx, bug):
    """mirage-project/mirage#751: the head's zero padding wins when every real logit is negative."""

    def greedy(hidden, weight):
        vocabulary, ids = len(weight), positions(ctx, 12, 12 * ctx.rank)
        logits = hidden @ F.pad(weight, (0, 0, 0, 24 - vocabulary))[ids].T
        logits = logits if bug else logits.masked_fill(ids >= vocabulary, -torch.inf)  # fault
        best, where = logits.max(-1, keepdim=True)
        best, tokens = kernels.gather(best, 1), kernels.gather(ids[where], 1)
        return tokens.gather(1, best.argmax(-1, keepdim=True))[:, 0]

    inputs = data(ctx, 32, 8), data(ctx, 21, 8) + 2
    check(greedy, lambda hidden, weight: (hidden @ weight.T).argmax(-1), inputs)


def to_fp8(x, amax):
    return (x * (448 / amax)).to(torch.float8_e4m3fn)


@twins
def test_gathered_in_fp8_with_each_ranks_own_scale(ctx, bug):
    """NVIDIA/TransformerEngine#74: pieces cast by different scales are read with the local one."""

    def parallel(x, weight):
        amax = x.abs().max()
        if not bug:
            dist.all_reduce(amax, dist.ReduceOp.MAX)  # fault
        whole = kernels.gather(to_fp8(x, amax).view(torch.uint8), 0).view(torch.float8_e4m3fn)
        return F.linear(whole.to(x.dtype) * (amax / 448), weight)

    def oracle(x, weight):
        amax = x.abs().max()
        return F.linear(to_fp8(x, amax).to(x.dtype) * (amax / 448), weight)

    inputs = data(ctx, 12, 16), data(ctx, 20, 16)
    check(parallel, oracle, inputs, input_layouts=Shard(0), output_layouts=Shard(1))


class CausalMixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24, bias=False), nn.Linear(8, 8)

    def forward(self, x):
        return self.out(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True))


@twins
def test_contiguous_pieces_taken_for_zigzag(ctx, bug):
    """THUDM/slime#1871: the loader cuts contiguous slices, but attention undoes a zigzag."""

    def forward(mixer, x):
        halves = kernels.all_gather(x, 1).chunk(2 * ctx.world, 1)
        zigzag = [n for rank in range(ctx.world) for n in (rank, 2 * ctx.world - 1 - rank)]
        held = zigzag if bug else list(range(2 * ctx.world))  # fault
        whole = torch.cat([halves[held.index(n)] for n in range(len(held))], 1)
        chunks = mixer(whole).chunk(2 * ctx.world, 1)
        return torch.cat([chunks[n] for n in held[2 * ctx.rank : 2 * ctx.rank + 2]], 1)

    def sum_gradients(mixer):
        for weight in mixer.parameters():
            dist.all_reduce(weight.grad)

    check(
        placed(ctx, CausalMixer()),
        placed(ctx, CausalMixer()),
        ctx.randn(2, 16, 8),
        parallel_call=forward,
        after_backward=sum_gradients,
        input_layouts=Shard(1),
        output_layouts=Shard(1),
        load=True,
    )


def merge(out, lse):
    shares = kernels.gather(lse[None], 0).softmax(0)[dist.get_rank()]
    return kernels.all_reduce(out * shares)


@twins(world=4, dtype="bfloat16")
def test_log_sum_exp_in_base_two(ctx, bug):
    """vllm-project/vllm#47079: the kernel's log-sum-exp is in base 2, and is merged as base e."""

    def decode_kernel(q, k, v):
        scores = q.float() @ k.float().mT / 4
        return scores.softmax(-1) @ v.float(), scores.logsumexp(-1, keepdim=True) / math.log(2)

    def parallel(q, k, v):
        out, lse = decode_kernel(q, k, v)
        return merge(out, lse if bug else lse * math.log(2)).to(q.dtype)  # fault

    inputs = data(ctx, 3, 4, 1, 16), data(ctx, 3, 4, 32, 16), data(ctx, 3, 4, 32, 16)
    layouts = Replicate(), Shard(2), Shard(2)
    check(parallel, F.scaled_dot_product_attention, inputs, input_layouts=layouts)


@twins
def test_sink_on_every_rank(ctx, bug):
    """InternLM/lmdeploy#3951: each context rank adds the attention sink, which belongs on one."""

    def attend(q, k, v, sink):
        scores = q @ k.mT / 4
        lse = scores.logsumexp(-1, keepdim=True)
        if sink is not None:
            lse = torch.logaddexp(lse, sink[:, None, None])
        return (scores - lse).exp() @ v, lse

    def parallel(q, k, v, sink):
        return merge(*attend(q, k, v, sink if bug or ctx.rank == 0 else None))  # fault

    inputs = data(ctx, 3, 4, 1, 16), data(ctx, 3, 4, 24, 16), data(ctx, 3, 4, 24, 16), data(ctx, 4)
    layouts = Replicate(), Shard(2), Shard(2), Replicate()
    check(parallel, lambda *x: attend(*x)[0], inputs, input_layouts=layouts)


@twins(world=4, mesh={"dp": 2, "cp": 2})
def test_advantages_whitened_without_the_context_ranks(ctx, bug):
    """THUDM/slime#2235: the statistics are summed over a group that leaves out context ranks."""

    def whiten(values, mask, group=None):
        sums = torch.stack([(values * mask).sum(), (values.square() * mask).sum(), mask.sum()])
        if group is not None:
            dist.all_reduce(sums, group=group)
        mean, square, count = sums[0] / sums[2], sums[1] / sums[2], sums[2]
        return (values - mean) * ((square - mean**2) * count / (count - 1) + 1e-8).rsqrt()

    def parallel(advantages, mask):
        group = ctx.mesh.get_group("dp") if bug else dist.group.WORLD  # fault
        return whiten(advantages, mask, group)

    layout = Shard(0, axis="dp") & Shard(1, axis="cp")
    inputs = data(ctx, 4, 16), (data(ctx, 4, 16) > -0.7).to(ctx.dtype)
    check(parallel, whiten, inputs, input_layouts=layout, output_layouts=layout)
