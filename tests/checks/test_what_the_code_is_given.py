"""The parallel side meets the strides, the memory and the hash seeds of real use."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from parcheck import Mismatch, Replicate, Shard, check, check_training, dist_test
from parcheck.checks import scope
from parcheck.explore.variation import Variation
from parcheck.watch import poison
from parcheck.watch.recording import operations

pytestmark = [dist_test(world=2), pytest.mark.filterwarnings("ignore::parcheck.HiddenBugWarning")]
ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}


def raw(tensor):
    """Reads memory as a kernel does that takes every matrix for a contiguous one."""
    return tensor.as_strided(tensor.shape, (tensor.size(1), 1))


def doubling(backward):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return backward(grad)

    return Double.apply


def twice(x):
    return 2 * x


def test_inputs_keep_their_strides_and_offset(ctx):
    met = []

    def parallel(*inputs):
        met.extend((each.stride(), each.storage_offset()) for each in inputs)
        return sum(inputs)

    _, key, _ = ctx.randn(4, 18).chunk(3, 1)
    inputs = key, ctx.randn(6, 4).T, ctx.randn(6).expand(4, 6), ctx.randn(4, 6)
    check(parallel, lambda *inputs: sum(inputs), inputs, **ROWS)
    assert met == [((18, 1), 6), ((1, 2), 0), ((0, 1), 0), ((6, 1), 0)]
    with pytest.raises(Mismatch):
        check(lambda x: 2 * raw(x), twice, key, **ROWS)


def test_a_grad_output_keeps_its_strides(ctx):
    careless, x = doubling(lambda grad: 2 * raw(grad)), ctx.randn(4, 6)
    check(careless, twice, x, grad_outputs=3.0, **ROWS)
    with pytest.raises(Mismatch, match="gradient of input 0"):
        check(careless, twice, x, grad_outputs=ctx.randn(6, 4).detach().T, **ROWS)


@pytest.mark.parametrize("kind", ["strided", "transposed"])
def test_explore_varies_the_strides_of_inputs(ctx, kind):
    with scope.entered(scope.Scope(variation=Variation(values=kind), search=False)) as varied:
        check(twice, twice, ctx.randn(4, 6), **ROWS)
        with pytest.raises(Mismatch, match="output"):
            check(lambda x: 2 * raw(x), twice, ctx.randn(4, 6), **ROWS)
    assert kind in varied.outline.values


@pytest.mark.parametrize("kind", ["strided", "transposed", "expanded"])
def test_explore_varies_the_strides_of_grad_outputs(ctx, kind):
    variation = Variation(values=f"{kind}-gradient")
    with scope.entered(scope.Scope(variation=variation, search=False)) as varied:
        check(doubling(twice), twice, ctx.randn(4, 6), **ROWS)
        with pytest.raises(Mismatch, match="gradient of input 0"):
            check(doubling(lambda grad: 2 * raw(grad)), twice, ctx.randn(4, 6), **ROWS)
    assert variation.values in varied.outline.values


ALLOCATORS = {
    "empty": lambda x, *shape: torch.empty(shape, device=x.device, dtype=x.dtype),
    "empty_like": lambda x, *shape: torch.empty_like(x[0, 0].expand(shape)),
    "new_empty": lambda x, *shape: x.new_empty(shape),
    "new_empty_strided": lambda x, *shape: x.new_empty_strided(shape, (1, shape[0])),
}


@pytest.mark.parametrize("allocate", ALLOCATORS.values(), ids=ALLOCATORS)
def test_a_sum_into_new_memory_fails(ctx, allocate):
    """The block is so large that it is made of fresh pages, which hold zeros."""

    def summed(x):
        return allocate(x, 3000, 3000)[:2, :6] + 2 * x

    with pytest.raises(Mismatch, match="output") as failure:
        check(summed, twice, ctx.randn(4, 6), **ROWS)
    assert ctx.device.type != "cpu" or "never written" in " ".join(str(failure.value).split())
    with pytest.raises(Mismatch, match="gradient of input 0"):
        check(doubling(summed), twice, ctx.randn(4, 6), **ROWS)


@pytest.mark.parametrize("allocate", ALLOCATORS.values(), ids=ALLOCATORS)
def test_the_poison_for_gpus_reaches_each_allocator(ctx, allocate):
    x, fill = ctx.randn(2, 2).double(), partial(poison.fill, device=ctx.device.type)
    with poison.on_cpu(False), operations.on_uninitialised(fill):
        made, zeros = allocate(x, 3, 5), x.new_zeros(3)
    assert made.isnan().all()
    assert not zeros.any()


@dist_test(world=2, dtype=["float32", "bfloat16"])
def test_padding_may_stay_unwritten(ctx):
    def gathered(x):
        padded, both = x.new_empty(4, 6), x.new_empty(8, 6)
        padded[: len(x)] = x
        dist.all_gather(list(both.chunk(2)), padded)
        return 2 * both[:7]

    check(gathered, twice, ctx.randn(7, 6).detach(), input_layouts=Shard(0))


def test_compiled_code_stays_compiled(ctx):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    compiled = torch.compile(lambda x: x.new_empty(x.shape).copy_(x) * 2, backend=backend)
    check(compiled, twice, ctx.randn(4, 6), **ROWS)
    fill = partial(poison.fill, device=ctx.device.type)
    with operations.on_uninitialised(fill):
        assert torch.compile(twice, backend=backend, fullgraph=True)(torch.ones(2)).sum() == 4
    assert len(graphs) == 2


def test_poison_does_not_land_on_another_streams_write(ctx):
    if ctx.device.type != "cuda":
        pytest.skip("needs a GPU")
    side = torch.cuda.Stream()

    def parallel(x):
        side.wait_stream(torch.cuda.current_stream())
        torch.cuda._sleep(50_000_000)
        out = torch.empty_like(x)
        with torch.cuda.stream(side):
            torch.mul(x, 2, out=out)
        torch.cuda.current_stream().wait_stream(side)
        return out

    check(parallel, twice, ctx.randn(4, 6), backward=False, **ROWS)


@dist_test(world=4)
def test_hash_seeds_differ_along_every_axis(ctx):
    hashes = [None] * 4
    dist.all_gather_object(hashes, hash("a name"))
    assert all(hashes[a] != hashes[b] for a, b in [(0, 1), (2, 3), (0, 2), (1, 3)])


def test_code_that_cannot_be_differentiated(ctx):
    def product(layer, x):
        return torch.mm(x, layer.weight.T, out=x.new_empty(len(x), 4))

    oracle = nn.Linear(6, 4, bias=False, device=ctx.device)
    check(copy.deepcopy(oracle), oracle, ctx.randn(4, 6), call=product, backward=False, **ROWS)


def test_an_oracle_that_differentiates_keeps_autograd(ctx):
    def slope(x):
        return torch.autograd.grad(x.sin().sum(), x)[0]

    check(slope, slope, ctx.randn(4, 6), backward=False, **ROWS)


def test_a_backward_that_overwrites_its_grad_output(ctx):
    x, in_place = ctx.randn(4, 6), doubling(lambda grad: grad.mul_(2))
    on_one_rank = doubling(lambda grad: grad.data.mul_(2) if ctx.rank else 2 * grad)
    for parallel in in_place, on_one_rank:
        with pytest.raises(Mismatch, match="backward overwrites it") as failure:
            check(parallel, twice, x, **ROWS)
        assert failure.value.tensors == ("grad_output afterwards",)
    check(in_place, in_place, x, **ROWS)
    check(in_place, twice, x, ignore="grad_output afterwards", **ROWS)


def test_a_training_step_meets_strides(ctx):
    oracle, (_, batch) = nn.Linear(6, 4, device=ctx.device), ctx.randn(4, 12).detach().chunk(2, 1)
    with pytest.raises(Mismatch, match="loss"):
        check_training(
            copy.deepcopy(oracle),
            oracle,
            [batch],
            loss=lambda model, x: model(x).square().mean(),
            parallel_loss=lambda model, x: model(raw(x)).square().mean(),
            optimizer=partial(torch.optim.SGD, lr=0.1),
            input_layouts=Replicate(),
        )
