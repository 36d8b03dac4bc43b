"""The ranges of lines hold the fault wherever it runs, and no advice leads away from it."""

import copy
import linecache
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
from mismatches import failure, says
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD, Adam

from parcheck import Flat, Shard, check, check_training, kernels
from parcheck.adapters.zero import ZeroTrainer
from parcheck.core.claims import Claim

pytestmark = [pytest.mark.dist_test(world=2), pytest.mark.usefixtures("no_search_gives_up")]
ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}


def words_of(function, *args, **options):
    return " ".join(str(failure(function, *args, **options)).partition("\n  rerun")[0].split())


def assert_held(words, most):
    ranges = re.findall(r"advice\.py:(\d+)(?:-(\d+))?", words.partition("through")[2])
    numbers = [n for first, last in ranges for n in range(int(first), int(last or first) + 1)]
    assert any("# fault" in linecache.getline(__file__, n) for n in numbers), words
    assert len(numbers) <= most, words


def data(ctx, *shape):
    return ctx.randn(*shape, requires_grad=False)


def squares(model, x):
    return (model(x) - 1).square().mean()


def train(ctx, wrap=DDP, **options):
    oracle = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 6)).to(ctx.device)
    options = {"loss": squares, "optimizer": partial(SGD, lr=0.1)} | options
    parallel, batches = wrap(copy.deepcopy(oracle)), [data(ctx, 8, 8) for _ in range(2)]
    return words_of(check_training, parallel, oracle, batches, input_layouts=Shard(0), **options)


class Squash(nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = 1.5  # fault

    def forward(self, x):
        return (x * self.slope).tanh()


def squashed(model):
    model[1] = Squash()
    return model


def test_a_number_that_is_set_far_from_its_use(ctx):
    assert_held(words_of(check, Squash(), nn.Tanh(), data(ctx, 8, 6), **ROWS), 2)


def test_a_helper_that_touches_no_tensor(ctx):
    def start(rank):
        return 3 * rank  # fault

    def parallel(x):
        return (x + torch.arange(8, device=x.device)[start(ctx.rank) :][:4, None]).sin()

    def oracle(x):
        return (x + torch.arange(8, device=x.device)[:, None]).sin()

    assert_held(words_of(check, parallel, oracle, data(ctx, 8, 6), **ROWS), 4)


class HandedOn(torch.autograd.Function):
    @staticmethod
    def forward(saved, x):
        return x.tanh()

    @staticmethod
    def backward(saved, grad):
        return grad  # fault


def test_a_backward_that_touches_no_tensor(ctx):
    def parallel(x):
        return HandedOn.apply(x.sin())

    assert_held(words_of(check, parallel, lambda x: x.sin().tanh(), ctx.randn(8, 6), **ROWS), 4)


def test_a_last_step_that_is_missing(ctx):
    def parallel(x):
        y = x.exp()
        return y  # fault

    words = words_of(check, parallel, lambda x: x.exp().sin(), data(ctx, 8, 6), **ROWS)
    assert_held(words, 2)
    assert says(words, Claim.STOPS_SHORT)


def test_a_cache(ctx):
    def write(x, cache, slot):
        cache[:, slot] = x  # fault
        return x.sin()

    inputs = data(ctx, 4, 8), torch.zeros(4, 3, 8, device=ctx.device)
    words = words_of(check, partial(write, slot=1), partial(write, slot=2), inputs, **ROWS)
    assert_held(words, 2)
    assert not says(words, Claim.DIMS_SWAPPED)


def under_fsdp(model):
    fully_shard(squashed(model)[0])
    return fully_shard(model)


def as_a_trainer(model):
    optimizer = kernels.ZeroOptimizer(squashed(model).parameters(), partial(SGD, lr=0.1))
    return ZeroTrainer(model, optimizer, squares)


def with_a_hook(model):
    def average(_, bucket):
        bucket.buffer().clamp_(-0.01, 0.01)  # fault
        work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    (model := DDP(model)).register_comm_hook(None, average)
    return model


@pytest.mark.parametrize("wrap", [under_fsdp, as_a_trainer, with_a_hook])
def test_what_can_have_no_stand_ins_is_traced_in_place(ctx, wrap):
    words = train(ctx, wrap, param_layouts=Flat() if wrap is as_a_trainer else None)
    if ctx.device.type == "cpu":
        assert_held(words, 6)
    else:
        assert not says(words, Claim.STOPS_MATCHING)


def test_a_trace_in_place_puts_the_weights_back(ctx):
    held, stepped = [], []

    def optimizer(weights):
        held.extend(weights)
        own = SGD(held, lr=0.1)
        own.register_step_post_hook(lambda *_: stepped.extend(w.detach().clone() for w in held))
        return own

    train(ctx, with_a_hook, parallel_optimizer=optimizer)
    assert all(
        now.equal(then) and now.grad is None for now, then in zip(held, stepped, strict=True)
    )


@pytest.mark.filterwarnings("ignore:this works on gloo")
def test_a_send_that_does_not_block_and_a_receive_that_does(ctx):
    def parallel(x):
        work = dist.isend(x, 1 - ctx.rank)
        dist.recv(other := torch.empty_like(x), 1 - ctx.rank)
        work.wait()
        return (x - other).sin()  # fault

    def oracle(x):
        return (x + x.roll(4, 0)).sin()

    if ctx.device.type != "cpu":
        pytest.skip("on a GPU, code that sends is not run again")
    assert_held(words_of(check, parallel, oracle, data(ctx, 8, 6), **ROWS), 4)


def test_a_step_with_an_odd_factor_is_not_put_down_to_its_rate(ctx):
    class Longer(SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.grad *= 2**0.5  # fault
            super().step()

    words = train(ctx, parallel_optimizer=partial(Longer, lr=0.1))
    assert says(words, Claim.TIMES_ANY(factor="1.414 times")) and not says(words, Claim.RATE)


def test_clipping_that_scales_up(ctx):
    def clip(weights, most):
        norm = torch.stack([each.grad.norm() for each in weights]).norm()
        for each in weights:
            each.grad *= most / norm
        return norm

    assert says(train(ctx, clip=50.0, parallel_clip=clip), Claim.SCALED_UP)


@pytest.mark.parametrize("claim", [Claim.STATE_ROUNDED(dtype="bfloat16"), Claim.UNCORRECTED])
def test_state_that_a_resume_spoils(ctx, claim):
    def resume(model, optimizer):
        for state in optimizer.state.values():
            if claim is Claim.UNCORRECTED:
                state["step"] += 1e6
            else:
                for key in ("exp_avg", "exp_avg_sq"):
                    state[key].copy_(state[key].bfloat16())
        return model, optimizer

    assert says(train(ctx, optimizer=partial(Adam, lr=0.01), resume=resume), claim)


def test_a_wrong_loss_is_not_explained_by_its_gradients_rows(ctx):
    def loss(model, x):
        y = model(x)
        y = torch.cat([y[:, :5], y[:, 5:].sin() + 1], 1)  # fault
        return (y - 1).square().mean()

    words = train(ctx, parallel_loss=loss)
    assert_held(words, 3)
    assert "the loss is wrong" in words and "in backward" not in words


def test_rows_of_a_dimension_that_was_never_cut_are_at_no_boundary(ctx):
    def parallel(x, weight):
        return kernels.all_reduce(x @ weight).index_fill(0, torch.tensor([8], device=x.device), 0)

    inputs, layouts = (data(ctx, 16, 12), data(ctx, 6, 12).T), (Shard(1), Shard(0))
    words = words_of(check, parallel, torch.matmul, inputs, input_layouts=layouts)
    assert says(words, Claim.ONE_ROW(rows=8))
    assert not says(words, Claim.AT_EDGES) and not says(words, Claim.AT_ENDS)


def test_weights_that_are_cut_at_the_wrong_offsets(ctx):
    oracle, own = (nn.Linear(8, rows, bias=False).to(ctx.device) for rows in (12, 6))
    own.weight.data.copy_(oracle.weight[5 * ctx.rank :][:6])
    layouts = {"output_layouts": Shard(1), "param_layouts": Shard(0)}
    words = words_of(check, own, oracle, data(ctx, 4, 8), **layouts)
    assert says(words, Claim.ROWS_MISTAKEN(rows="0:6, 5:11"))


def test_replicas_that_agree_on_one_ranks_shard(ctx):
    def parallel(x):
        return kernels.all_reduce(x.square().sum(0) * (ctx.rank == 0))

    oracle, x = (lambda x: x.square().sum(0)), data(ctx, 8, 16)
    words = words_of(check, parallel, oracle, x, input_layouts=Shard(0))
    assert says(words, Claim.ONE_SHARD(members="rank 0")) and not says(words, Claim.SHARD_ALONE)


@pytest.mark.dist_test(mesh={"dp": 2, "cp": 2}, world=4)
def test_a_factor_of_two_names_every_axis_of_that_size(ctx):
    words = words_of(check, lambda x: x.sin() / 2, torch.sin, data(ctx, 8, 8))
    assert says(words, Claim.MAY_BE_TWO(axes='"dp" or "cp"'))


def test_a_shard_of_one_row_has_no_boundary_to_blame(ctx):
    def parallel(x):
        return torch.stack([x[0].cos(), x[1].sin()])

    layouts = {"input_layouts": Shard(1), "output_layouts": None}
    words = words_of(
        check, lambda x: parallel(kernels.gather(x, 1)), torch.sin, data(ctx, 2, 2, 16), **layouts
    )
    assert "some-rows" in words
    assert not says(words, Claim.AT_EDGES) and not says(words, Claim.AT_ENDS)


def test_a_buffer_that_lacks_its_reduction_gets_lines(ctx):
    class Calibrated(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("largest", torch.zeros((), device=ctx.device))

        def forward(self, x):
            self.largest.copy_(x.abs().max())  # fault
            return x.sin()

    assert_held(words_of(check, Calibrated(), Calibrated(), data(ctx, 8, 8), **ROWS), most=3)


def test_a_namesake_in_another_function_is_left_out(ctx):
    def slope():
        return 2  # fault

    def parallel(x):
        return (x * slope()).tanh()

    def outer(x):
        return parallel(x) + 1  # other tests have a `parallel` too

    words = words_of(check, outer, lambda x: x.tanh() + 1, data(ctx, 8, 8))
    assert_held(words, most=5)
