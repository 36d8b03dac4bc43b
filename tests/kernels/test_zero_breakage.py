"""Break ZeRO, sharded init and the whole GPT, and see their own suites fail."""

import pytest
import torch
from torch import nn

from parcheck import Mismatch, dist_test
from parcheck.kernels import ParallelRMSNorm, ZeroOptimizer, all_reduce
from parcheck.kernels.sharded_init import deferred, recipe, sharding
from parcheck.kernels.zero.flat import Bucket
from parcheck.kernels.zero.reducer import Reducer

DTYPES = ["float32", "float16", "bfloat16"]
STEPS, GRADIENTS, STATE = (f"zero/test_zero_{name}" for name in ("steps", "gradients", "state"))


def faults(**cases):
    """Each is the edit (function, old, new), then the suite's module, test and arguments."""
    return pytest.mark.parametrize(("edit", "target"), cases.values(), ids=cases.keys())


def run(suite, ctx, target, **fixtures):
    module, test, *arguments = target
    getattr(suite(module), test)(ctx, *arguments, **fixtures)


@faults(
    zero_gradient=(
        (Reducer._receive, "total.div_(bucket.world)", "total.zero_()"),
        (STEPS, "test_stage_1_against_ddp", True),
    ),
    summed_not_averaged=(
        (Reducer._receive, "total.div_(bucket.world)", "total"),
        (STEPS, "test_adam_with_a_loss_scale", 2),
    ),
    loss_scale_left_in=(
        (ZeroOptimizer.backward, "copy=True).div_(scale)", "copy=True)"),
        (STEPS, "test_stage_1_against_stage_2"),
    ),
    shards_gathered_in_reverse=(
        (Bucket.gather, "len(row)))", "len(row)).flip(0))"),
        (STEPS, "test_sgd", 1, True),
    ),
    weights_never_gathered=(
        (ZeroOptimizer.step, "self._gather_weights()", "pass"),
        (STEPS, "test_sgd", 2, True),
    ),
    never_steps=(
        (ZeroOptimizer.step, "self._wrapped.step()", "pass"),
        (STEPS, "test_sgd", 1, False),
    ),
    accumulation_overwrites=(
        (ZeroOptimizer.backward, "shard.grad.add_(own)", "own"),
        (STEPS, "test_accumulation_and_clipping", 2),
    ),
    clipped_by_the_shards_norm=(
        (ZeroOptimizer.clip_grad_norm_, "dist.all_reduce(squares, group=group)", "pass"),
        (STEPS, "test_accumulation_and_clipping", 1),
    ),
    schedule_cut_off=(
        (
            ZeroOptimizer._expose_wrapped,
            "= self._wrapped.param_groups",
            "= deepcopy(self._wrapped.param_groups)",
        ),
        (STEPS, "test_parameter_groups_and_a_schedule"),
    ),
    start_not_broadcast=(
        (ZeroOptimizer._broadcast_weights, "parameter.copy_(value)", "pass"),
        (STEPS, "test_ranks_start_from_the_first_ranks_weights"),
    ),
    late_gradient_lost=(
        (Reducer._finish, "self._send(bucket)", "[setattr(p, 'grad', None) for p in late]"),
        (GRADIENTS, "test_a_gradient_that_arrives_twice"),
    ),
)
@dist_test(world=2, dtype=DTYPES)
def test_a_wrong_number_fails_the_zero_suite(ctx, mutate, suite, edit, target):
    mutate(*edit)
    with pytest.raises(Mismatch):
        run(suite, ctx, target)


@faults(
    unused_layer_given_zeros=(
        (Reducer._finish, " if p not in self._idle", ""),
        (GRADIENTS, "test_an_unused_layer_keeps_no_gradient", 2),
    ),
    no_overlap=(
        (Reducer.reduce, "self._overlapping = overlap", "pass"),
        (GRADIENTS, "test_buckets_leave_during_backward", True),
    ),
    overflow_ignored=(
        (ZeroOptimizer.step, "if not self.skipped:", "if True:"),
        (GRADIENTS, "test_an_overflow_in_one_shard_skips_the_step_everywhere", 2),
    ),
    shard_is_a_view_of_the_bucket=(
        (ZeroOptimizer.backward, "own if shard", "own.repeat(2)[: len(own)] if shard"),
        (STATE, "test_a_rank_holds_only_its_share", 2),
    ),
)
@dist_test(world=2, dtype="bfloat16")
def test_a_broken_promise_fails_the_zero_suite(ctx, mutate, suite, edit, target):
    mutate(*edit)
    with pytest.raises(AssertionError):
        run(suite, ctx, target)


@dist_test(world=2, dtype="float16")
def test_an_overflow_kept_local_fails_the_zero_suite(ctx, mutate, suite):
    mutate(ZeroOptimizer.step, "overflow = on_any_rank(overflow, group)", "continue")
    # The rank that steps would wait here for ever, and pytest.raises cannot catch a deadlock.
    mutate(ZeroOptimizer._gather_weights, "in self._buckets", "in ()")
    with pytest.raises(Mismatch) as caught:
        suite(GRADIENTS).test_an_overflow_in_one_shard_skips_the_step_everywhere(ctx, 2)
    assert caught.value.cause == "replicas-differ"


@dist_test(world=2, dtype="bfloat16")
def test_masters_rounded_every_step_fail_the_zero_suite(ctx, mutate, suite):
    mutate(
        ZeroOptimizer._follow_model, "== current, shard, current", "== current, current, current"
    )
    with pytest.raises(Mismatch):
        suite(STEPS).test_sgd(ctx, 2, True)


@dist_test(world=2, dtype="bfloat16")
def test_state_saved_in_the_wrong_order_fails_the_zero_suite(ctx, mutate, suite, tmp_path):
    mutate(ZeroOptimizer._whole, ".cpu()", ".flip(0).cpu()")
    with pytest.raises(AssertionError):
        suite(STATE).test_state_saved_at_one_world_loads_at_another(ctx, tmp_path)


def test_colossals_tolerance_accepts_a_zero_gradient_for_three_of_four_tensors():
    """The `zero_gradient` fault above, as the published test judges it in bfloat16."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(123, 253), nn.Linear(253, 512)).bfloat16()
    model(torch.rand(64, 123).bfloat16()).mean().backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    accepted = [torch.allclose(0 * g, g, rtol=4e-3, atol=4e-3) for g in gradients]
    assert all(g.any() for g in gradients) and sum(accepted) >= 3


INIT = "init/test_sharded_init"


@faults(
    each_shard_drawn_on_its_own=(  # the published sharded init, which went untested for it
        (recipe.Recipe.make, "piece.select(chunk, start)", "chunk[: len(own)]"),
        (INIT, "test_gpt2_has_the_bits_of_replicated_init", 0),
    ),
    generator_not_advanced=(
        (deferred.Deferred.record, "in step.draw(self.dtype, generator)", "in ()"),
        (INIT, "test_gpt2_has_the_bits_of_replicated_init", -1),
    ),
    untied=(
        (sharding.build_sharded, "if parameter not in built:", "if True:"),
        (INIT, "test_gpt2_has_the_bits_of_replicated_init", 0),
    ),
    built_whole_then_cut=(
        (sharding._shard_of, "and tensor.is_pending", "and False"),
        (INIT, "test_a_rank_allocates_only_its_shard"),
    ),
    resharded_in_reverse=(
        (sharding._move, "in pieces]", "in pieces][::-1]"),
        (INIT, "test_gpt2_resharded_and_replicated_again_runs"),
    ),
)
@dist_test(world=2, dtype=DTYPES)
def test_a_fault_fails_the_init_suite(ctx, mutate, suite, edit, target):
    mutate(*edit)
    has_failed = torch.zeros((), device=ctx.device)
    try:
        run(suite, ctx, target)
    except AssertionError:  # perhaps on one rank only
        has_failed += 1
    assert all_reduce(has_failed) > 0


@pytest.mark.parametrize(
    "edit",
    [
        (ParallelRMSNorm.forward, "copy(weight, self.group)", "weight"),
        (ZeroOptimizer.clip_grad_norm_, "else set(replicated)", "else set()"),
    ],
    ids=["norm_gradient_not_summed", "replicas_counted_twice_in_the_norm"],
)
@dist_test(mesh={"dp": 1, "ring": 2, "tp": 2}, dtype=["float32"])
def test_a_fault_fails_the_model_suite(ctx, mutate, suite, edit):
    mutate(*edit)
    with pytest.raises(Mismatch):
        suite("model/test_gpt").test_five_steps_with_every_parallelism(ctx)
