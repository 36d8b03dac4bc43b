"""Faults of tensor and sequence parallelism. Each docstring names its report."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fresh_parts import SGD, batches, data, mlp, placed, positions, regression, twins
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor import Shard as Cut

from parcheck import Partial, Shard, Striped, check, check_training, kernels

SEQUENCE = {"input_layouts": Shard(2), "output_layouts": Shard(2)}
COLUMN_THEN_ROW = {"up.weight": Shard(0), "down.weight": Shard(1)}


class Block(nn.Module):
    def __init__(self, hidden=32):
        super().__init__()
        self.up, self.down = nn.Linear(16, hidden, bias=False), nn.Linear(hidden, 16, bias=False)

    def forward(self, x, residual):
        out = self.down(F.silu(self.up(x)))
        return out if residual is None else out + residual


@twins(dtype="bfloat16")
def test_residual_fused_in_before_the_sum(ctx, bug):
    """mirage-project/mirage#722: every rank adds the residual before the all-reduce."""

    def forward(block, x, residual):
        out = block(x, residual if bug or ctx.rank == 0 else None)  # fault
        dist.all_reduce(out)
        return out

    pair = placed(ctx, Block(16)), placed(ctx, Block())
    options = {"param_layouts": COLUMN_THEN_ROW, "load": True, "backward": False}
    check(*pair, (data(ctx, 10, 16), data(ctx, 10, 16)), parallel_call=forward, **options)


class Adapted(nn.Module):
    def __init__(self, ranks=1):
        super().__init__()
        self.base = nn.Linear(24 // ranks, 16, bias=False)
        self.lora_a = nn.Linear(24 // ranks, 4, bias=False)
        self.lora_b = nn.Linear(4, 16 // ranks, bias=False)

    def forward(self, x):
        return self.base(x) + self.lora_b(self.lora_a(x))


@twins
def test_whole_delta_added_to_a_partial_result(ctx, bug):
    """NVIDIA-NeMo/Megatron-Bridge#5635: the adapter gathers a delta that is later summed."""

    def delta(layer, x):
        own = layer.lora_b(kernels.copy(kernels.all_reduce(layer.lora_a(x))))
        margins = ctx.rank * own.size(-1), (ctx.world - 1 - ctx.rank) * own.size(-1)
        return kernels.gather(own, -1) if bug else F.pad(own, margins)  # fault

    def forward(layer, x):
        return kernels.all_reduce(layer.base(x) + delta(layer, x))

    pair = placed(ctx, Adapted(ctx.world)), placed(ctx, Adapted())
    layouts = {"lora_b.weight": Shard(0), "*": Shard(1)}
    options = {"input_layouts": Shard(1), "param_layouts": layouts, "load": True}
    check(*pair, ctx.randn(10, 24), parallel_call=forward, **options)


@twins(world=4)
def test_greedy_token_is_a_local_index(ctx, bug):
    """tenstorrent/tt-xla#5004: an argmax over vocabulary-sharded logits is a local index."""

    def greedy(head, hidden):
        logits = head(hidden)
        best, tokens = logits.max(-1, keepdim=True)
        tokens = tokens if bug else tokens + ctx.rank * logits.size(-1)  # fault
        winner = kernels.gather(best, -1).argmax(-1, keepdim=True)
        return kernels.gather(tokens, -1).gather(-1, winner)[:, 0]

    check(
        placed(ctx, nn.Linear(16, 10)),
        placed(ctx, nn.Linear(16, 40)),
        data(ctx, 12, 16),
        call=lambda head, hidden: head(hidden).argmax(-1),
        parallel_call=greedy,
        param_layouts=Shard(0),
        load=True,
        backward=False,
    )


@twins
def test_partial_gradient_clipped_by_its_local_norm(ctx, bug):
    """NVIDIA-NeMo/Automodel#3477: the clipping helper takes a Partial gradient for a whole one."""

    def parallel_loss(model, batch):
        x, target = (DTensor.from_local(each, ctx.mesh, [Cut(0)]) for each in batch)
        return (model(x) - target).square().mean().full_tensor()

    def clip(weights, limit):
        weights = list(weights)
        for weight in () if bug else weights:
            weight.grad = weight.grad.redistribute(placements=weight.placements)  # fault
        grads = [weight.grad.to_local() for weight in weights]
        norm = nn.utils.get_total_norm(grads)
        for grad in grads:
            grad.mul_((limit / (norm + 1e-6)).clamp(max=1))
        return norm

    model = copy.deepcopy(oracle := mlp(ctx))
    for layer in (model[0], model[2]):
        for name, weight in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(distribute_tensor(weight, ctx.mesh, [Replicate()])))
    options = {"loss": regression, "parallel_loss": parallel_loss, "input_layouts": Shard(0)}
    options |= {"optimizer": SGD, "clip": 0.1, "parallel_clip": clip}
    check_training(model, oracle, batches(ctx), **options)


@twins
def test_residual_stream_copied_from_a_partial_sum(ctx, bug):
    """sgl-project/sglang#8631: residual and norm are taken before the ranks' terms are summed."""

    def forward(norm, hidden, residual):
        hidden = hidden + residual if ctx.rank == 0 else hidden.clone()
        if not bug:
            dist.all_reduce(hidden)  # fault
        residual, hidden = hidden.clone(), norm(hidden)
        if bug:
            dist.all_reduce(hidden)
        return hidden, residual

    oracle = placed(ctx, nn.RMSNorm(16, eps=1e-6))
    check(
        copy.deepcopy(oracle),
        oracle,
        (data(ctx, 10, 16), data(ctx, 10, 16)),
        call=lambda norm, hidden, residual: (norm(hidden + residual), hidden + residual),
        parallel_call=forward,
        input_layouts=(Partial(), None),
        backward=False,
    )


@twins
def test_packed_roll_uses_unpadded_boundaries(ctx, bug):
    """NVIDIA/Megatron-LM#4494: the roll finds local documents by their unpadded lengths."""
    real, padded = [0, 7, 18, 24], [0, 8, 20, 26]

    def oracle(x):
        documents = x.tensor_split(padded[1:-1])
        return torch.cat([F.pad(each[1:], (0, 0, 0, 1)) for each in documents])

    def parallel(x):
        bounds = [each // ctx.world for each in (real if bug else padded)]  # fault
        rolled = []
        for document in x.tensor_split(bounds[1:-1]):
            following = kernels.all_gather(document[None], 0).roll(-1, 0)[ctx.rank]
            if ctx.rank == ctx.world - 1:
                following = F.pad(following[1:], (0, 0, 0, 1))
            rolled.append(following)
        return torch.cat(rolled)

    check(parallel, oracle, ctx.randn(26, 8), input_layouts=Striped(0), output_layouts=Striped(0))


def rotate(x, at):
    half = x.size(-1) // 2
    angles = at[:, None] * 100 ** -(torch.arange(half).to(x) / half)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


@twins(world=4)
def test_rotary_positions_of_a_round_robin_split(ctx, bug):
    """sgl-project/sglang#28463: a strided share of the tokens is rotated by wrong positions."""

    def oracle(q, k, v):
        at = positions(ctx, q.size(2))
        return F.scaled_dot_product_attention(rotate(q, at), rotate(k, at), v, is_causal=True)

    def parallel(q, k, v):
        local = positions(ctx, q.size(2))
        at = local if bug else local * ctx.world + ctx.rank  # fault
        return kernels.ring_attention(
            rotate(q, at), rotate(k, at), v, causal=True, layout="striped"
        )

    inputs = tuple(data(ctx, 1, 2, 24, 8) for _ in range(3))
    check(parallel, oracle, inputs, input_layouts=Striped(2), output_layouts=Striped(2))


def attend(q, k, v):
    scores = q @ k.mT / q.size(-1) ** 0.5
    return scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True)


def merge(parts):
    outs, sums = (torch.stack(each) for each in zip(*parts, strict=True))
    return (outs * sums.softmax(0)).sum(0), sums.logsumexp(0)


def from_previous(x):
    rank, world = dist.get_rank(), dist.get_world_size()
    send = dist.P2POp(dist.isend, x.contiguous(), (rank + 1) % world)
    receive = dist.P2POp(dist.irecv, received := x.new_empty(x.shape), (rank - 1) % world)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    return received


@twins
def test_replicated_text_travels_round_the_ring(ctx, bug):
    """sgl-project/sglang#33327: replicated text is rotated as if sharded, and counts twice."""

    def oracle(q, image, text):
        return F.scaled_dot_product_attention(q, *torch.cat([text, image], 2).chunk(2, -1))

    def parallel(q, image, text):
        block = torch.cat([text, image], 2)
        parts = [attend(q, *block.chunk(2, -1))]
        block = block if bug else image  # fault
        for _ in range(ctx.world - 1):
            block = from_previous(block)
            parts.append(attend(q, *block.chunk(2, -1)))
        return merge(parts)[0]

    inputs = data(ctx, 1, 2, 16, 8), data(ctx, 1, 2, 16, 16), data(ctx, 1, 2, 5, 16)
    layouts = Shard(2), Shard(2), None
    check(parallel, oracle, inputs, input_layouts=layouts, output_layouts=Shard(2))


@twins(world=3)
def test_padding_keys_are_attended_to(ctx, bug):
    """ByteDance-Seed/VeOmni#1139: the sequence is padded for Ulysses, and nothing masks that."""

    def parallel(q, k, v):
        length = q.size(2)
        pieces = (kernels.split(F.pad(x, (0, 0, 0, -length % ctx.world)), 2) for x in (q, k, v))
        q, k, v = (kernels.all_to_all(x, 1, 2) for x in pieces)
        mask = None if bug else positions(ctx, k.size(2))[None] < length  # fault
        out = kernels.all_to_all(F.scaled_dot_product_attention(q, k, v, mask), 2, 1)
        return kernels.gather(out, 2)[:, :, :length]

    inputs = tuple(ctx.randn(2, 6, 16, 8) for _ in range(3))
    check(parallel, F.scaled_dot_product_attention, inputs)


class SelfAttention(nn.Module):
    def __init__(self, exchange=False):
        super().__init__()
        self.qkv, self.out, self.exchange = nn.Linear(16, 48), nn.Linear(16, 16), exchange

    def forward(self, x):
        qkv = self.qkv(x).unflatten(-1, (3, 4, 4)).permute(2, 0, 3, 1, 4)
        qkv = kernels.all_to_all(qkv, 2, 3) if self.exchange else qkv  # fault
        heads = F.scaled_dot_product_attention(*qkv)
        heads = kernels.all_to_all(heads, 2, 1) if self.exchange else heads
        return self.out(heads.transpose(1, 2).flatten(2))


@twins
def test_attention_stays_within_its_shard(ctx, bug):
    """ByteDance-Seed/VeOmni#1158: one path never does Ulysses' all-to-all."""
    pair = placed(ctx, SelfAttention(exchange=not bug)), placed(ctx, SelfAttention())
    options = {"input_layouts": Shard(1), "output_layouts": Shard(1), "load": True}
    check(*pair, ctx.randn(2, 12, 16), backward=False, **options)


@twins
def test_ring_backward_reads_the_first_block_again(ctx, bug):
    """NVIDIA-NeMo/Automodel#3157: each step of backward reads the keys saved at step 0."""

    class Ring(torch.autograd.Function):
        @staticmethod
        def forward(saved, q, k, v):
            block, parts = torch.stack([k, v]), [attend(q, k, v)]
            for _ in range(ctx.world - 1):
                block = from_previous(block)
                parts.append(attend(q, *block))
            out, sums = merge(parts)
            saved.save_for_backward(q, k, v, out, sums)
            return out

        @staticmethod
        def backward(saved, grad):
            q, own_k, own_v, out, sums = saved.saved_tensors
            block, scale = torch.stack([own_k, own_v]), q.size(-1) ** -0.5
            dq, dblock = torch.zeros_like(q), torch.zeros_like(block)
            for _ in range(ctx.world):
                k, v = (own_k, own_v) if bug else block  # fault
                p = (q @ k.mT * scale - sums).exp()
                dscores = p * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) * scale
                dq += dscores @ k
                dblock = from_previous(dblock + torch.stack([dscores.mT @ q, p.mT @ grad]))
                block = from_previous(block)
            return dq, *dblock

    inputs = tuple(ctx.randn(2, 2, 16, 8) for _ in range(3))
    check(Ring.apply, F.scaled_dot_product_attention, inputs, **SEQUENCE)
