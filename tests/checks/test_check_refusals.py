"""A wrong call raises UsageError on every rank, with the fix."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from toy_layers import Mlp, ShardedMlp, built

from parcheck import Shard, UsageError, check, dist_test


def communicating(x):
    dist.all_reduce(x.detach().clone())
    return x


def no_float64(x):
    assert x.dtype != torch.float64
    return x


def cases(ctx):
    x, mlp, sin = ctx.randn(6, 12), built(ctx, Mlp()), torch.sin
    twin, bigger = copy.deepcopy(mlp), copy.deepcopy(mlp)
    bigger.extra = nn.Parameter(torch.ones(1))
    apart = copy.deepcopy(mlp)
    apart.up.bias.data += ctx.rank
    constant, halves = nn.LayerNorm(12).to(x), nn.LayerNorm(6).to(x)
    return {
        "input 0 differs between rank 0 and rank 1": lambda: check(sin, sin, (x + ctx.rank,)),
        "up.bias differs between rank 0 and rank 1": lambda: check(twin, apart, (x,)),
        "oracle": lambda: check(sin, communicating, (x,)),
        "random numbers": lambda: check(sin, lambda x: F.alpha_dropout(x, 0.5, True), (x,)),
        "cannot look into": lambda: check(sin, lambda x: object(), (x,)),
        "parallel side returns a object": lambda: check(
            lambda x: object() if ctx.rank else x, sin, (x,)
        ),
        "the oracle uses a trainable": lambda: check(lambda x: twin(x), lambda x: mlp(x), (x,)),
        "the parallel side uses a trainable": lambda: check(lambda x: twin(x), sin, (x,)),
        "no rank holds the oracle's parameter up.weight": lambda: check(twin.forward, mlp, (x,)),
        "trains extra": lambda: check(bigger, mlp, (x,)),
        "'upp.*' matches nothing": lambda: check(
            twin, mlp, (x,), param_layouts={"upp.*": Shard(0)}
        ),
        "ignore: 'bias' matches nothing": lambda: check(twin, mlp, (x,), ignore="bias"),
        "tolerance: 'out' matches nothing": lambda: check(sin, sin, (x,), tolerance={"out": 8}),
        "multiple of the noise": lambda: check(sin, sin, (x,), tolerance=-1),
        "nothing to compare": lambda: check(sin, sin, (x,), ignore="*"),
        "Leave truth= out": lambda: check(sin, no_float64, (x,), truth=torch.float64),
        "returns output 0, output 1": lambda: check(lambda x: (x, x), sin, (x,)),
        "2 layouts for 1": lambda: check(sin, sin, (x,), input_layouts=[Shard(0), Shard(1)]),
        "no axis 'dp'": lambda: check(sin, sin, (x,), grad_average="dp"),
        "grad_outputs takes full values": lambda: check(sin, sin, (x,), grad_outputs=x[:3]),
        "load=True needs the layout": lambda: check(ShardedMlp(2), mlp, (x,), load=True),
        "cannot be worked out": lambda: check(built(ctx, ShardedMlp(2)), mlp, (x,)),
        '"weight": Shard(0),': lambda: check(halves, constant, (x,)),
        "mesh= takes": lambda: check(sin, sin, (x,), mesh="tp"),
    }


@dist_test(world=2)
@pytest.mark.filterwarnings("ignore::parcheck.HiddenBugWarning")
def test_every_refusal_leaves_the_ranks_in_step(ctx):
    for words, call in cases(ctx).items():
        with pytest.raises(UsageError) as caught:
            call()
        assert words in str(caught.value)
    check(torch.sin, torch.sin, (ctx.randn(4, 4),))


def test_without_a_process_group():
    with pytest.raises(UsageError, match="no process group"):
        check(torch.sin, torch.sin, (torch.ones(2),))
