"""Training as people do it: schedules, groups by name, resuming, and master weights."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR
from toy_layers import Mlp, adam, batches, built, sgd, squared_error, verdicts

from parcheck import Flat, Mismatch, Shard, StepInfo, UsageError, check_training, dist_test
from parcheck.adapters import ZeroTrainer
from parcheck.kernels import ZeroOptimizer

pytestmark = [dist_test(world=3), pytest.mark.filterwarnings("ignore::parcheck.HiddenBugWarning")]
warm_up = partial(LambdaLR, lr_lambda=lambda step: step / 10)


def train(ctx, wrap=DistributedDataParallel, steps=4, oracle=None, **options):
    oracle = oracle or built(ctx, Mlp())
    options = {"loss": squared_error, "optimizer": adam, "input_layouts": Shard(0)} | options
    return check_training(wrap(copy.deepcopy(oracle)), oracle, batches(ctx, steps), **options)


def failed(*args, **options):
    with pytest.raises(Mismatch) as caught:
        train(*args, **options)
    return caught.value


def test_a_schedule(ctx):
    train(ctx, scheduler=warm_up)
    fast = partial(LambdaLR, lr_lambda=lambda step: ctx.world * step / 10)
    assert "step 2" in str(failed(ctx, scheduler=warm_up, parallel_scheduler=fast))


def test_groups_by_name_have_the_oracles_names_on_both_sides(ctx):
    def grouped(model):
        decays = {"up.weight": 0.5, "down.weight": 0.1}
        named = model.named_parameters()
        assert len(model) == len(list(model.parameters()))
        return torch.optim.AdamW(
            [{"params": p, "weight_decay": decays.get(n, 0)} for n, p in named]
        )

    train(ctx, optimizer=grouped)


def reload(model, optimizer, lose=""):
    fresh = DistributedDataParallel(copy.deepcopy(model.module))
    new, saved = adam(fresh.parameters()), copy.deepcopy(optimizer.state_dict())
    for state in saved["state"].values() if lose in ("exp_avg", "exp_avg_sq", "step") else ():
        state[lose].zero_()
    if lose == "weights":
        fresh.module.up.bias.data.zero_()
    new.load_state_dict(saved)
    return fresh, new


@pytest.mark.parametrize("lose", ["exp_avg", "exp_avg_sq", "step", "weights"])
def test_what_is_lost_over_a_resume_fails(ctx, lose):
    error = failed(ctx, resume=partial(reload, lose=lose))
    first = "weight up.bias after resume" if lose == "weights" else "update of up.weight"
    assert error.tensors[0] == first


def test_the_schedule_goes_on_after_a_resume(ctx):
    made = []

    def saved_too(optimizer):
        made.append(warm_up(optimizer))
        made[-1].load_state_dict(made[0].state_dict())
        return made[-1]

    assert len(train(ctx, resume=reload, scheduler=warm_up)) == 4
    train(ctx, resume=reload, scheduler=warm_up, parallel_scheduler=saved_too)
    assert "step 4" in str(
        failed(ctx, resume=reload, scheduler=warm_up, parallel_scheduler=warm_up)
    )
    stairs = partial(torch.optim.lr_scheduler.StepLR, step_size=50)
    error = failed(ctx, resume=reload, scheduler=stairs, parallel_scheduler=stairs)
    assert error.tensors == ("schedule after resume",)


def zero(model, group=None, **options):
    optimizer = ZeroOptimizer(model.parameters(), adam, group=group, **options)
    return ZeroTrainer(model, optimizer, squared_error)


@pytest.mark.parametrize("loads", [True, False])
def test_a_resume_on_fewer_ranks(ctx, loads):
    def on_two(trainer):
        saved, pair = trainer.optimizer.state_dict(), dist.new_group([0, 1])
        if ctx.rank < 2:
            fresh = zero(trainer.model, pair)
            if loads:
                fresh.optimizer.load_state_dict(saved)
            return fresh

    if loads:
        assert len(train(ctx, zero, resume=on_two, param_layouts=Flat())) == 4
    else:
        assert "world 2" in str(failed(ctx, zero, resume=on_two, param_layouts=Flat()))


@pytest.mark.parametrize("sharded", [False, True])
def test_an_optimizer_that_has_stepped_is_adopted(ctx, sharded):
    oracle = built(ctx, Mlp())
    model = copy.deepcopy(oracle)
    optimizer = ZeroOptimizer(model.parameters(), adam) if sharded else adam(model.parameters())
    scheduler = None if sharded else warm_up(optimizer)
    for batch in batches(ctx, 3):
        (optimizer.backward if sharded else torch.Tensor.backward)(squared_error(model, batch))
        optimizer.step(), optimizer.zero_grad(), scheduler and scheduler.step()
    oracle.load_state_dict(model.state_dict())
    if sharded:
        trainer = ZeroTrainer(model, optimizer, squared_error)
        train(ctx, lambda _: trainer, oracle=oracle, param_layouts=Flat())
    else:
        own = {"parallel_optimizer": lambda _: optimizer, "parallel_scheduler": lambda _: scheduler}
        train(
            ctx, lambda _: DistributedDataParallel(model), oracle=oracle, scheduler=warm_up, **own
        )


def test_a_wrong_start_of_the_optimizer_is_not_adopted(ctx):
    def counts_from_one(parameters):
        optimizer = adam(parameters)
        for weight in parameters:
            moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": torch.tensor(1.0), **moments}
        return optimizer

    assert "step 1" in str(failed(ctx, parallel_optimizer=counts_from_one))


def test_zeros_for_a_gradient_that_is_none(ctx):
    def average(model):
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            dist.all_reduce(weight.grad.div_(ctx.world))

    oracle = built(ctx, Mlp())
    oracle.spare = nn.Parameter(ctx.randn(3).detach())
    options = {"wrap": lambda model: model, "oracle": oracle, "after_backward": average}
    error = failed(ctx, optimizer=torch.optim.Adam, **options)
    assert (error.cause, error.tensors) == ("wrong-update", ("update of spare",))
    train(ctx, optimizer=partial(torch.optim.SGD, lr=0.1), **options)  # to which it is all the same


def test_masters_must_reach_the_weights_that_compute(ctx, monkeypatch):
    def run():
        oracle = built(ctx, Mlp()).bfloat16()
        options = {"loss": squared_error, "input_layouts": Shard(0), "param_layouts": Flat()}
        slow = partial(torch.optim.Adam, lr=3e-4)
        model = copy.deepcopy(oracle)
        trainer = ZeroTrainer(model, ZeroOptimizer(model.parameters(), slow), squared_error)
        data = [[each.bfloat16() for each in batch] for batch in batches(ctx, 3)]
        check_training(trainer, oracle, data, optimizer=slow, **options)

    run()
    monkeypatch.setattr(ZeroOptimizer, "_gather_weights", lambda self: None)
    monkeypatch.setattr(ZeroOptimizer, "_follow_model", lambda self: None)
    with pytest.raises(Mismatch, match="not its master weight") as caught:
        run()
    assert caught.value.cause == "wrong-update"


@pytest.mark.parametrize(
    ("pattern", "is_weak"),
    [("xx...", False), ("x..x.", False), ("...xx", True), (".x.x", True), ("..x..x.", True)],
)
def test_a_run_that_keeps_skipping_is_weak(ctx, records, pattern, is_weak):
    class Skipping(ZeroTrainer):
        steps = iter(pattern)

        def step(self):
            if next(self.steps) == ".":
                return super().step()
            self.optimizer.zero_grad()
            return StepInfo(skipped=True)

    def wrap(model):
        return Skipping(model, ZeroOptimizer(model.parameters(), sgd), squared_error)

    train(ctx, wrap, len(pattern), optimizer=sgd, param_layouts=Flat())
    if ctx.rank == 0:
        assert verdicts("update of up.bias") == [{"x": "unjudged", ".": "pass"}[c] for c in pattern]
        assert verdicts("update of the weights") == ["weak"] * is_weak


def test_a_rate_of_zero_tests_no_update(ctx, records):
    train(ctx, steps=1, scheduler=warm_up)
    assert ctx.rank or verdicts("update of the weights") == ["weak"]


def test_factories_that_cannot_serve_are_refused(ctx):
    oracle = built(ctx, Mlp())
    existing = adam(oracle.parameters())
    for words, options in {
        "optimizer= takes a function": {"optimizer": existing},
        "ignores the parameters": {"optimizer": lambda _: existing},
        "holds the oracle's": {"parallel_optimizer": lambda _: existing},
        "must return an optimizer": {"optimizer": lambda _: None},
        "scheduler= takes a function": {"scheduler": warm_up(existing)},
        "takes no argument": {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau},
        "on the optimizer that it is given": {"scheduler": lambda _: warm_up(existing)},
        "needs scheduler=": {"parallel_scheduler": warm_up},
        "2 or more batches": {"resume": reload, "steps": 1},
        "must return .model, optimizer.": {"resume": lambda model, optimizer: model},
        "first rank must go on": {"resume": lambda *both: both if ctx.rank else None},
        "clip= differs between rank 0 and rank 1": {"clip": ctx.rank + 1},
        "batches= differs": {"steps": ctx.rank + 2},
    }.items():
        with pytest.raises(UsageError, match=words):
            train(ctx, oracle=oracle, **options)
