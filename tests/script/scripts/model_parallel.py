"""A small decoder that is split by hand along any of five axes, with one fault if it is asked for.

Its shards draw their own values, its stages and experts are numbered from 0, and its head is tied.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
for axis in ("tp", "pp", "cp", "ep"):
    parser.add_argument(f"--{axis}", type=int, default=1)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--data", choices=["loader", "collator", "dataset", "inline"], default="loader")
parser.add_argument("--layers-a-stage", type=int, help="so that the model grows with the world")
parser.add_argument("--odd-fusion", action="store_true")
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--clip", action="store_true", help="by hand, with tensor parallelism alone")
parser.add_argument("--dtype", default="float32")
parser.add_argument("--fault", default="")
args = parser.parse_args()
world, fault, dtype = int(os.environ["WORLD_SIZE"]), args.fault, getattr(torch, args.dtype)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
WORDS, WIDTH, HEADS, HEAD, LENGTH, EXPERTS = 29, 16, 4, 4, 8, 4

sizes = {name: getattr(args, name) if world > 1 else 1 for name in ("pp", "cp", "tp")}
grid = torch.arange(world).view(-1, *sizes.values())


class Axis:
    def __init__(self, *dims):
        lines = grid.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims)).flatten(0, -2)
        self.group, _ = dist.new_subgroups_by_enumeration(lines.tolist())
        self.ranks = dist.get_process_group_ranks(self.group)
        self.size, self.rank = len(self.ranks), self.group.rank()

    def sum(self, tensor):
        dist.all_reduce(tensor := tensor.contiguous().clone(), group=self.group)
        return tensor


dp, pp, cp, tp, copies = Axis(0), Axis(1), Axis(2), Axis(3), Axis(0, 2)
has_experts, spread = args.ep > 1, dp.size if args.ep > 1 else 1


class Linked(torch.autograd.Function):
    """Applies one function forward, and another backward."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.back = backward
        return forward(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.back(gradient), None, None


def enter(x):
    return Linked.apply(x, torch.clone, torch.clone if fault == "backward" else tp.sum)


def leave(x):
    return Linked.apply(x, tp.sum, torch.clone)


def exchange(x, axis, scatter, gather):
    def swap(tensor, cut, join):
        sent = torch.stack(tensor.chunk(axis.size, cut)).contiguous()
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=axis.group)
        return torch.cat(list(received), join)

    return Linked.apply(x, lambda t: swap(t, scatter, gather), lambda g: swap(g, gather, scatter))


def linear(inputs, outputs, seed):
    layer = nn.Linear(inputs, outputs, bias=False)
    generator = torch.Generator().manual_seed(seed * 8 + (0 if fault == "seed" else tp.rank))
    nn.init.normal_(layer.weight, std=0.2, generator=generator)
    return layer


class Feed(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.sizes = [size // tp.size for size in ([24, 24, 6] if args.odd_fusion else [24, 24, 0])]
        self.gate_up = linear(WIDTH, sum(self.sizes), seed)
        self.down = linear(24 // tp.size, WIDTH, seed + 500)

    def forward(self, x):
        gate, up, shift = self.gate_up(x if fault == "feed" else enter(x)).split(self.sizes, -1)
        up = up + shift.repeat_interleave(4, -1) if args.odd_fusion else up
        return leave(self.down(F.silu(gate) * up))


class Mixture(nn.Module):
    """Every expert sees every token, so that the exchange has fixed sizes."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.router, count = nn.Linear(WIDTH, EXPERTS), EXPERTS // spread
        self.experts = nn.ModuleList(Feed(seed * 9 + dp.rank * count + at) for at in range(count))

    def forward(self, x):
        sent = exchange(x.expand(EXPERTS, *x.shape), dp, 0, 1)
        results = torch.stack([expert(own) for expert, own in zip(self.experts, sent, strict=True)])
        shares = self.router(x).softmax(-1).movedim(-1, 0)[..., None]
        return (shares * exchange(results, dp, 1, 0)).sum(0)


class Layer(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.sizes = [HEADS * HEAD // tp.size] + [HEADS // 2 * HEAD // tp.size] * 2
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(args.dropout)
        self.qkv = linear(WIDTH, sum(self.sizes), 10 + number)
        self.out = linear(self.sizes[0], WIDTH, 100 + number)
        self.feed = (Mixture if has_experts else Feed)(200 + number)

    def forward(self, x):
        parts = self.qkv(enter(self.norm(x))).split(self.sizes, -1)
        q, k, v = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts)
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        q, k, v = (exchange(each, cp, 1, 2) for each in (q, k, v))
        scale = (self.sizes[0] if fault == "scale" else HEADS * HEAD) ** -0.5
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        x = x + self.drop(leave(self.out(exchange(heads, cp, 2, 1).transpose(1, 2).flatten(2))))
        return x + self.feed(F.rms_norm(x, [WIDTH]))


ROWS = -(-WORDS // tp.size)  # of each rank's vocabulary, which is padded
is_first, is_last = pp.rank == 0, pp.rank == pp.size - 1


def own_words(tokens):
    local = tokens - tp.rank * ROWS
    is_own = (local >= 0) & (local < ROWS)
    return local * is_own, is_own


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        count = args.layers_a_stage or args.layers // pp.size
        if is_first:
            self.embed = nn.Embedding(ROWS, WIDTH, _weight=linear(WIDTH, ROWS, 1).weight)
        self.layers = nn.ModuleList(Layer(pp.rank * count + at) for at in range(count))
        if is_last:
            self.head = linear(WIDTH, ROWS, 1)
        if is_first and is_last:
            self.head.weight = self.embed.weight

    def forward(self, x):
        if is_first:
            local, is_own = own_words(x)
            x = leave(self.embed(local) * is_own[..., None])
        for layer in self.layers:
            x = layer(x)
        return self.head(enter(F.rms_norm(x, [WIDTH]))) if is_last else x


def loss_of(logits, labels):
    is_real = torch.arange(ROWS, device=device) + tp.rank * ROWS < WORDS
    local, is_own = own_words(labels)
    picked = leave(logits.float().gather(-1, local[..., None])[..., 0] * is_own)
    return (leave((logits.float().exp() * is_real).sum(-1)).log() - picked).mean()


def cut(rows):
    inputs, labels = rows[:, :-1], rows[:, 1:]
    at = 0 if fault == "labels" else cp.rank
    return inputs.chunk(cp.size, 1)[cp.rank], labels.chunk(cp.size, 1)[at]


def batches():
    seed = dist.get_rank() if fault == "data" else dp.rank
    rows = torch.randint(WORDS, (64, LENGTH + 1), generator=torch.Generator().manual_seed(seed))
    if args.data == "collator":
        return DataLoader(list(rows), 4, collate_fn=lambda samples: cut(torch.stack(samples)))
    if args.data == "dataset":
        return DataLoader(list(zip(*cut(rows), strict=True)), 4)
    return map(cut, DataLoader(rows, 4) if args.data == "loader" else rows.split(4))


def take_passes(inputs, labels):
    """All the forward passes, and then all the backward passes."""
    passes, before, after = [], pp.ranks[pp.rank - 1], pp.ranks[(pp.rank + 1) % pp.size]
    for x, y in zip(inputs.to(device).chunk(2), labels.to(device).chunk(2), strict=True):
        if not is_first:
            dist.recv(x := torch.empty(*x.shape, WIDTH, device=device, dtype=dtype), before)
        result = model(x.requires_grad_(not is_first))
        if is_last:
            result = loss_of(result, y) / (1 if fault == "undivided" and pp.size > 1 else 2)
        else:
            dist.send(result.detach(), after)
        passes.append((x, result))
    for x, result in passes:
        gradient = None if is_last else torch.empty_like(result)
        if not is_last:
            dist.recv(gradient, after)
        result.backward(gradient)
        if not is_first:
            dist.send(x.grad, before)


def reduce_gradients():
    for name, weight in model.named_parameters():
        if "experts" in name and spread > 1:
            weight.grad /= 1 if fault == "experts" else spread
        else:
            weight.grad = copies.sum(weight.grad) / copies.size
    if pp.size > 1 and fault != "untied":
        tied = model.embed if is_first else model.head if is_last else None
        total = pp.sum(tied.weight.grad if tied else torch.zeros(ROWS, WIDTH, device=device))
        if tied:
            tied.weight.grad = total


def clip():
    gradients = [weight.grad for weight in model.parameters()]
    squares = sum(each.square().sum() / (1 if each.dim() > 1 else tp.size) for each in gradients)
    factor = (0.1 / tp.sum(squares).sqrt()).clamp(max=1)
    for each in gradients:
        each *= factor


model = Decoder().to(device, dtype)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
torch.manual_seed(dist.get_rank() if fault == "masks" else dp.rank * 8 + cp.rank)
for batch in batches():
    take_passes(*batch)
    reduce_gradients()
    if args.clip:
        clip()
    optimizer.step()
    optimizer.zero_grad()
    if is_last or fault != "schedule":
        optimizer.param_groups[0]["lr"] *= 0.9
