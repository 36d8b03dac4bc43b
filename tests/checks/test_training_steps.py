import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from toy_layers import LAYOUTS, Mlp, ShardedMlp, adam, batches, built, sgd, squared_error

from parcheck import Mismatch, Shard, StepInfo, Trainer, UsageError, check_training, dist_test
from parcheck.checks import scope

pytestmark = [
    dist_test(world=3, dtype=["float32", "bfloat16"]),
    pytest.mark.filterwarnings("ignore::parcheck.HiddenBugWarning"),
]


def train(ctx, wrap=DistributedDataParallel, steps=3, **options):
    oracle = built(ctx, Mlp())
    options = {"loss": squared_error, "optimizer": adam, "input_layouts": Shard(0)} | options
    return check_training(wrap(copy.deepcopy(oracle)), oracle, batches(ctx, steps), **options)


def failed(ctx, *args, **options):
    with pytest.raises(Mismatch) as caught:
        train(ctx, *args, **options)
    return caught.value


class Engine(Trainer):
    """Data parallelism by hand. `skips(step)` says whether this rank skips."""

    def __init__(self, model, skips=lambda step: False, then=lambda model: None):
        self.model, self.optimizer, self.steps = model, adam(model.parameters()), 0
        self.skips, self.then = skips, then

    def backward(self, microbatches):
        loss = torch.stack([squared_error(self.model, each) for each in microbatches]).mean()
        (loss / dist.get_world_size()).backward()
        for weight in self.model.parameters():
            dist.all_reduce(weight.grad)
        return loss.item()

    def grads(self):
        return {name: weight.grad for name, weight in self.params().items()}

    def step(self):
        self.steps += 1
        if not (skipped := self.skips(self.steps)):
            self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            self.then(self.model)
        return StepInfo(skipped=skipped)

    def params(self):
        return dict(self.model.named_parameters())


@pytest.mark.parametrize("optimizer", [sgd, adam])
def test_data_parallel_with_accumulation_and_clipping(ctx, optimizer):
    infos = train(ctx, optimizer=optimizer, accumulate=2, clip=0.1)
    assert len(infos) == 3 and all(info.norm > 0.1 and not info.skipped for info in infos)


def test_tensor_parallel_needs_a_global_norm(ctx):
    def global_clip(parameters, limit):
        squares = sum(weight.grad.float().square().sum() for weight in parameters)
        dist.all_reduce(squares)
        torch.nn.utils.clip_grads_with_norm_(parameters, limit, squares.sqrt())
        return squares.sqrt()

    options = {"input_layouts": None, "param_layouts": LAYOUTS, "load": True, "clip": 0.1}
    train(ctx, lambda _: built(ctx, ShardedMlp(3)), parallel_clip=global_clip, **options)
    assert failed(ctx, lambda _: built(ctx, ShardedMlp(3)), **options).cause == "clipping"


@pytest.mark.parametrize("rate", [0.0, 0.022])
def test_a_missing_or_wrong_update_fails(ctx, rate):
    error = failed(ctx, parallel_optimizer=lambda ps: torch.optim.AdamW(ps, lr=rate, eps=1e-4))
    assert error.tensors[0].startswith("update of") and "step 1" in str(error)


def test_an_optimizer_that_never_steps_fails_even_at_a_small_rate(ctx):
    def at(rate):
        return lambda parameters: torch.optim.Adam(parameters, lr=rate)

    failed(ctx, optimizer=at(1e-4), parallel_optimizer=at(0.0))


def test_adam_does_not_hide_a_doubled_gradient(ctx):
    def double(model):
        for weight in model.parameters():
            weight.grad *= 2

    assert failed(ctx, after_backward=double).tensors[0] == "gradient of up.weight"


def test_a_fused_optimizer_passes(ctx):
    train(ctx, parallel_optimizer=lambda ps: torch.optim.AdamW(ps, lr=0.02, eps=1e-4, fused=True))


def test_the_limit_does_not_grow_with_the_steps(ctx):
    train(ctx, steps=30)
    for kind in ("gradient", "update") if ctx.rank == 0 else ():
        seen = [c.detects for c in scope.current().comparisons if c.name == f"{kind} of up.weight"]
        assert len(seen) == 30 and max(seen[-5:]) <= 4 * max(seen[:5])


def test_skipped_steps(ctx):
    infos = train(ctx, lambda model: Engine(model, lambda step: step == 2), accumulate=2)
    assert [info.skipped for info in infos] == [False, True, False]
    error = failed(ctx, lambda model: Engine(model, lambda step: step == 2 and ctx.rank == 1))
    assert "only ranks [1] skipped" in str(error)
    assert failed(ctx, lambda model: Engine(model, lambda step: True)).cause == "blind"
    error = failed(
        ctx, lambda model: Engine(model, lambda step: True, lambda m: m.up.bias.mul_(0.9))
    )
    assert error.cause == "wrong-update"


def test_replicas_may_not_drift_by_even_one_bit(ctx):
    def nudge(model):
        if ctx.rank == 2:
            model.up.bias[0] = model.up.bias[0].nextafter(model.up.bias.new_tensor(9))

    assert failed(ctx, lambda model: Engine(model, then=nudge)).cause == "replicas-differ"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"accumulate": 3}, "8 rows"),
        ({"accumulate": 0}, "1 or more"),
        ({"clip": -1}, "above 0"),
        ({"steps": 0}, "one full batch"),
        ({"wrap": Engine, "load": True}, "a Trainer does that itself"),
        ({"wrap": repr}, "module, or a Trainer"),
    ],
)
def test_refusals(ctx, options, words):
    with pytest.raises(UsageError, match=words):
        train(ctx, **options)
