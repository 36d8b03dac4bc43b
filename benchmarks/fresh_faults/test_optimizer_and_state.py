"""Faults of optimizers, checkpoints, buffers and caches. Each docstring names its report."""

import copy
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fresh_parts import ADAMW, ROWS, TRAINING, batches, data, mlp, placed, positions, twins
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.lr_scheduler import LinearLR

from parcheck import Striped, check, check_training


@twins
def test_schedule_does_not_reach_the_inner_optimizer(ctx, bug):
    """mosaicml/composer#3259: the wrapper's groups are rebuilt, so the inner rate never moves."""

    class Wrapper(torch.optim.Optimizer):
        def __init__(self, base):
            super().__init__(base.param_groups, base.defaults)
            self.base = base

        def step(self):
            self.base.step()

    def build(weights):
        wrapper = Wrapper(ADAMW(weights))
        schedule(wrapper)
        groups = wrapper.param_groups
        wrapper.param_groups = [dict(group) for group in groups] if bug else groups  # fault
        for group in wrapper.param_groups:
            group["lr"] = group.pop("initial_lr")
        return wrapper

    oracle, schedule = mlp(ctx), partial(LinearLR, start_factor=0.1, total_iters=4)
    parallel = fully_shard(copy.deepcopy(oracle), mesh=ctx.mesh)
    options = TRAINING | {"parallel_optimizer": build, "scheduler": schedule}
    check_training(parallel, oracle, batches(ctx), **options)


class WithMasters(torch.optim.SGD):
    """Updates master copies, and writes them into the model."""

    def __init__(self, weights):
        self.weights = list(weights)
        self.masters = [weight.detach().clone().float() for weight in self.weights]
        super().__init__(self.masters, lr=0.1)

    @torch.no_grad()
    def step(self):
        for master, weight in zip(self.masters, self.weights, strict=True):
            master.grad = weight.grad.float()
        super().step()
        for master, weight in zip(self.masters, self.weights, strict=True):
            weight.copy_(master)

    def zero_grad(self, set_to_none=True):
        for weight in self.weights:
            weight.grad = None


@twins
def test_masters_copied_before_the_checkpoint_is_loaded(ctx, bug):
    """NVIDIA/apex#42: on resuming, the master weights are cloned from the fresh model."""

    def resume(model, optimizer):
        saved, model = copy.deepcopy(model.state_dict()), DDP(mlp(ctx))
        if not bug:
            model.load_state_dict(saved)  # fault
        optimizer = WithMasters(model.parameters())
        model.load_state_dict(saved)
        return model, optimizer

    oracle, options = mlp(ctx), TRAINING | {"optimizer": partial(torch.optim.SGD, lr=0.1)}
    options |= {"parallel_optimizer": WithMasters, "resume": resume}
    check_training(DDP(copy.deepcopy(oracle)), oracle, batches(ctx, 4), **options)


class Heads(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.heads = nn.ModuleDict({name: nn.Linear(8, 3) for name in names})

    def forward(self, x):
        return torch.cat([self.heads[name](x) for name in sorted(self.heads)], -1)


@twins
def test_layers_built_in_another_order(ctx, bug):
    """Lightning-AI/pytorch-lightning#17025: moments are loaded by index, into other layers."""

    def resume(model, optimizer):
        weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        names = ["depth", "colour"]  # As a set may list them in another process.
        model = DDP(placed(ctx, Heads(names if bug else sorted(names))))  # fault
        model.load_state_dict(weights)
        (optimizer := ADAMW(model.parameters())).load_state_dict(state)
        return model, optimizer

    oracle = placed(ctx, Heads(["colour", "depth"]))
    check_training(DDP(copy.deepcopy(oracle)), oracle, batches(ctx, 4), resume=resume, **TRAINING)


@twins
def test_norms_and_biases_decayed_too(ctx, bug):
    """verl-project/verl#7215: the FSDP path gives all parameters one weight decay."""

    def groups(weights):
        matrices = [weight for weight in weights if weight.ndim > 1]
        others = [weight for weight in weights if weight.ndim == 1]
        return [{"params": matrices}, {"params": others, "weight_decay": 0.0}]

    def build(weights):
        return ADAMW(weights if bug else groups(weights))  # fault

    oracle = placed(ctx, nn.Sequential(nn.LayerNorm(8), *mlp(ctx)))
    options = TRAINING | {"optimizer": lambda weights: ADAMW(groups(weights))}
    parallel = fully_shard(copy.deepcopy(oracle), mesh=ctx.mesh)
    check_training(parallel, oracle, batches(ctx), parallel_optimizer=build, **options)


@twins
def test_replicated_cache_written_as_if_sharded(ctx, bug):
    """vllm-project/vllm#57260: the context ranks' slot mapping is applied to every cache group."""

    def write(cache, keys, at, sharded):
        if sharded:
            own = at % ctx.world == ctx.rank
            keys, at = keys[own], at[own] // ctx.world
        cache[at] = keys

    def parallel(keys, at, caches):
        for kind, cache in caches.items():
            write(cache, keys, at, sharded=bug or kind == "full")  # fault
        return keys.sum(-1)

    def oracle(keys, at, caches):
        for cache in caches.values():
            cache[at] = keys
        return keys.sum(-1)

    caches = {kind: data(ctx, 16, 8) for kind in ("full", "sliding")}
    inputs = data(ctx, 6, 8), positions(ctx, 6, 5), caches
    check(parallel, oracle, inputs, input_layouts=(None, None, {"full": Striped(0)}))


class InputNormalisation(nn.Module):
    """Keeps running statistics in plain attributes, which DDP does not see."""

    def __init__(self, device, synchronise=False):
        super().__init__()
        self.synchronise = synchronise
        self.mean, self.square = torch.zeros(8, device=device), torch.ones(8, device=device)

    def forward(self, x):
        moments = torch.stack([x.detach().mean(0), x.detach().square().mean(0)])
        if self.synchronise:
            dist.all_reduce(moments.div_(dist.get_world_size()))  # fault
        self.mean = 0.9 * self.mean + 0.1 * moments[0]
        self.square = 0.9 * self.square + 0.1 * moments[1]
        return (x - self.mean) * (self.square - self.mean.square()).rsqrt()


@twins
def test_input_statistics_kept_by_each_rank(ctx, bug):
    """speechbrain/speechbrain#2102: the running mean and variance are local to each process."""
    layers = mlp(ctx)
    oracle = nn.Sequential(InputNormalisation(ctx.device), layers)
    model = nn.Sequential(InputNormalisation(ctx.device, not bug), copy.deepcopy(layers))
    check_training(DDP(model), oracle, batches(ctx), **TRAINING)


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.linspace(-1, 1, 8))

    def targets(self, teacher):
        return F.softmax((teacher - self.centre) / 0.5, -1)

    def forward(self, teacher):
        targets = self.targets(teacher)
        self.centre.lerp_(teacher.mean(0), 0.1)
        return targets


@twins
def test_centre_is_a_mean_of_means(ctx, bug):
    """lightly-ai/lightly#2062: micro-batches of unequal size weigh the same in DINO's centre."""

    def deferred(module, teacher):
        targets, total, count = [], torch.zeros_like(module.centre), 0
        for part in teacher.split(5):
            targets.append(module.targets(part))
            mean = part.mean(0) / ctx.world
            dist.all_reduce(mean)
            weight = 1 if bug else len(part)  # fault
            total, count = total + weight * mean, count + weight
        module.centre.lerp_(total / count, 0.1)
        return torch.cat(targets)

    pair = Centre().to(ctx.device), Centre().to(ctx.device)
    check(*pair, data(ctx, 24, 8), parallel_call=deferred, **ROWS)
