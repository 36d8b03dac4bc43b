"""A rank holds 1/W of the state, and the state moves between worlds."""

from copy import deepcopy

import torch
import torch.distributed as dist
from zero_case import ADAM, DTYPES, MLP, WORLDS, both_stages, check_zero, own_shard, with_zero

from parcheck import assert_replicated, dist_test
from parcheck.kernels import LossScale

pytestmark = dist_test(world=WORLDS, dtype=DTYPES)


def allocated(tensors):
    """Bytes of storage, which a small view of a large buffer cannot hide."""
    storages = [tensor.untyped_storage() for tensor in tensors if tensor is not None]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@both_stages
def test_a_rank_holds_only_its_share(ctx, stage):
    oracle = MLP(ctx)
    model, zero = with_zero(oracle, ADAM, stage=stage)
    shards = list(zero.shards.values())
    gradients = []
    zero.register_step_pre_hook(
        lambda *_: gradients.append(allocated(t.grad for t in [*model.parameters(), *shards]))
    )
    check_zero(model, zero, oracle, ADAM, oracle.batches(ctx))

    def share(*layers):
        return sum(4 * -(-p.numel() // ctx.world) for layer in layers for p in layer.parameters())

    used = share(model.first, model.last)
    moments = [state[key] for state in zero.state.values() for key in ("exp_avg", "exp_avg_sq")]
    assert allocated(shards) == share(model)
    assert allocated(moments) == 2 * used
    if stage == 2:
        assert max(gradients) == used


def test_state_saved_at_one_world_loads_at_another(ctx, tmp_path):
    """Train on every rank, resume on half of them in the other stage, and then on all again."""
    half = max(ctx.world // 2, 1)
    legs = [
        (ctx.world, None, 2),
        (half, dist.new_group(list(range(half))), 1),
        (ctx.world, None, 2),
    ]
    oracle = MLP(ctx)
    for leg, (world, group, stage) in enumerate(legs):
        batches = oracle.batches(ctx)
        if ctx.rank < world:
            train_a_leg(oracle, batches, group, stage, tmp_path, leg)
        dist.barrier(device_ids=[ctx.device.index] if ctx.device.type == "cuda" else None)


def train_a_leg(oracle, batches, group, stage, folder, leg):
    saved = torch.load(folder / f"{leg - 1}.pt", weights_only=True) if leg else None
    if saved:
        oracle.load_state_dict(saved["model"])
    scale = LossScale(1 if saved else 128, growth_interval=3)
    model, zero = with_zero(oracle, ADAM, stage=stage, group=group, loss_scale=scale)
    if saved:
        zero.load_state_dict(saved["optimizer"])
        assert_holds(zero, saved["optimizer"], group)

    def resumed_adam(parameters):
        adam = ADAM(parameters)
        if saved:
            adam.load_state_dict(deepcopy(saved["optimizer"]))
        return adam

    check_zero(model, zero, oracle, resumed_adam, batches, mesh=group)
    assert zero.loss_scale.value == 128 * 2**leg  # it doubled after steps 3 and 6

    state = zero.state_dict()
    assert_holds(zero, state, group)
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": state}, folder / f"{leg}.pt")


def assert_holds(zero, state, group):
    """The optimizer's shards are those of the whole state."""
    pairs = []
    for index, (parameter, shard) in enumerate(zero.shards.items()):
        if shard.dtype != parameter.dtype:
            pairs.append((shard, state["master_weights"][index]))
        assert (shard in zero.state) == (index in state["state"])
        for key in ("exp_avg", "exp_avg_sq") if shard in zero.state else ():
            pairs.append((zero.state[shard][key], state["state"][index][key]))
    assert_replicated(torch.cat([whole.flatten() for _, whole in pairs]), mesh=group)
    for shard, whole in pairs:
        assert torch.equal(shard.cpu(), own_shard(whole, group))
