"""Operations and losses on DTensors, each held to itself on plain tensors."""

from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch.distributed import tensor as dt

from parcheck import Partial, check


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def along_each_dim(module, names):
    return {
        f"{n}-{dim}": partial(f, dim=dim) for n, f in named(module, names).items() for dim in (0, 1)
    }


def reduced(names, prepare=lambda x, y: (x, y)):
    """Each loss with each reduction. `prepare` brings its two arguments into their ranges."""
    return {
        f"{name}-{reduction}": lambda x, y, f=f, r=reduction: f(*prepare(x, y), reduction=r)
        for name, f in named(F, names).items()
        for reduction in ("mean", "sum", "none")
    }


def labels(y):
    return y.detach().argmax(1)


# Of one matrix.
UNARY = {
    **named(torch, "abs neg exp sin tanh erf sigmoid square clone t flatten"),
    **named(torch, "sum mean var std prod max min median norm trace tril triu"),
    **named(F, "relu gelu silu softplus logsigmoid normalize"),
    **along_each_dim(torch, "sum mean var std prod amax amin logsumexp nansum argmax"),
    **along_each_dim(torch, "cumsum cumprod logcumsumexp softmax log_softmax diff argsort"),
    **along_each_dim(torch.linalg, "vector_norm"),
    "norm-1": lambda x: torch.linalg.vector_norm(x, 1),
    "norm-inf": lambda x: torch.linalg.vector_norm(x, torch.inf),
    "norm-0": lambda x: torch.linalg.vector_norm(x.relu(), 0),
    "count_nonzero": lambda x: x.relu().count_nonzero(),
    "any": lambda x: (x > 1.5).any(0),
    "all": lambda x: (x > -1.5).all(0),
    "plus-one": lambda x: x + 1,
    "one-minus": lambda x: 1 - x,
    "clamp": lambda x: x.clamp(-0.5, 0.5),
    "to-int": lambda x: (4 * x).int(),
    "max-dim": lambda x: x.max(0).values,
    "topk": lambda x: x.topk(2, 0).values,
    "sort": lambda x: x.sort(0).values,
    "kthvalue": lambda x: x.kthvalue(2, 0).values,
    "cummax": lambda x: x.cummax(0).values,
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1, 0),
    "slice": lambda x: x[1:-1],
    "stride": lambda x: x[::2],
    "select": lambda x: x[1],
    "split": lambda x: x.split(2)[1],
    "unbind": lambda x: x.unbind(1)[1],
    "diagonal": lambda x: x.diagonal(),
    "reshape": lambda x: x.reshape(x.shape[1], -1),
    "expand": lambda x: x[None].expand(3, -1, -1),
    "repeat": lambda x: x.repeat(2, 1),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 0),
    "unfold": lambda x: x.unfold(0, 3, 1),
    "pad": lambda x: F.pad(x, (1, 2, 1, 0)),
    "pad-value": lambda x: F.pad(x, (1, 1), value=2.0),
    "pad-reflect": lambda x: F.pad(x, (1, 1), mode="reflect"),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[1:]),
    "group_norm": lambda x: F.group_norm(x, 1),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "avg_pool": lambda x: F.avg_pool1d(x, 2),
    "max_pool": lambda x: F.max_pool1d(x, 2),
    "interpolate": lambda x: F.interpolate(x[None], scale_factor=2.0, mode="linear"),
}
# Of two matrices of one shape.
BINARY = {
    **named(torch, "add sub mul maximum minimum atan2 logaddexp dist kron"),
    **named(F, "linear cosine_similarity pairwise_distance"),
    **reduced("mse_loss l1_loss smooth_l1_loss huber_loss"),
    **reduced("binary_cross_entropy_with_logits", lambda x, y: (x, y.sigmoid())),
    **reduced("binary_cross_entropy", lambda x, y: (x.sigmoid(), y.detach().sigmoid())),
    **reduced("soft_margin_loss hinge_embedding_loss", lambda x, y: (x, y.detach().sign())),
    **reduced("poisson_nll_loss", lambda x, y: (x, y.abs())),
    **reduced("cross_entropy nll_loss", lambda x, y: (x, labels(y))),
    "cross_entropy-ignore": lambda x, y: F.cross_entropy(x, labels(y), ignore_index=1),
    "cross_entropy-smooth": lambda x, y: F.cross_entropy(x, labels(y), label_smoothing=0.1),
    "cross_entropy-weight": lambda x, y: F.cross_entropy(x, labels(y), y.detach().abs().sum(0)),
    "cross_entropy-soft": lambda x, y: F.cross_entropy(x, y.softmax(1)),
    "kl_div": lambda x, y: F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean"),
    "div": lambda x, y: x / (2 + y.sin()),
    "lerp": lambda x, y: x.lerp(y, 0.3),
    "where": lambda x, y: torch.where(x > 0, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 2.0),
    "cat": lambda x, y: torch.cat([x, y]),
    "stack": lambda x, y: torch.stack([x, y], 1),
    "mm": lambda x, y: x.t() @ y,
    "addmm": lambda x, y: torch.addmm(x, x, y.t() @ y, beta=0.5),
    "bmm": lambda x, y: x[:, :, None] @ y[:, None],
    "dot": lambda x, y: x[0] @ y[0],
    "mv": lambda x, y: x @ y[0],
    "linear-bias": lambda x, y: F.linear(x, y, y[:, 0]),
    "layer_norm-affine": lambda x, y: F.layer_norm(x, x.shape[1:], y[0], y[1]),
    "gather": lambda x, y: x.gather(1, labels(y)[:, None]),
    "scatter": lambda x, y: x.scatter(1, labels(y)[:, None], 2.0),
    "scatter_add": lambda x, y: x.scatter_add(1, labels(y)[:, None], y),
    "index": lambda x, y: x[labels(y)],
    "index_select": lambda x, y: x.index_select(0, labels(y)),
    "index_add": lambda x, y: x.index_add(0, labels(y), y),
    "embedding": lambda x, y: F.embedding(labels(y), x),
    "embedding-padding": lambda x, y: F.embedding(labels(y), x, padding_idx=1),
    "attention": lambda x, y: F.scaled_dot_product_attention(x[None, None], *[y[None, None]] * 2),
}
OPERATIONS = UNARY | BINARY
PLACEMENTS = dt.Shard(0), dt.Shard(1), dt.Partial()
SHAPES = {"even": (8, 6), "uneven": (7, 5)}


def placements_of(name):
    if name in UNARY:
        return [(each,) for each in PLACEMENTS]
    return [
        pair
        for pair in product(PLACEMENTS, [*PLACEMENTS, dt.Replicate()])
        if pair[1] in (pair[0], dt.Replicate())
    ]


def check_operation(ctx, name, shape, placements):
    def distributed(x, placement):
        if placement.is_partial():
            return dt.DTensor.from_local(x, ctx.mesh, [placement])
        return dt.DTensor.from_local(x, ctx.mesh, [dt.Replicate()]).redistribute(
            placements=[placement]
        )

    def parallel(*inputs):
        return OPERATIONS[name](*map(distributed, inputs, placements)).full_tensor()

    layouts = [Partial() if each.is_partial() else None for each in placements]
    check(
        parallel, OPERATIONS[name], [ctx.randn(*shape) for _ in placements], input_layouts=layouts
    )
