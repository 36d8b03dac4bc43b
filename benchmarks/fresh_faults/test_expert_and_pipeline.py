"""Faults of expert and pipeline parallelism. Each docstring names its report."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fresh_parts import SGD, batches, data, mlp, placed, regression, twins
from torch import nn
from torch.distributed import tensor as dt
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.experimental import local_map

from parcheck import OnRank, Shard, StepInfo, Trainer, check, check_training, kernels


class Moe(nn.Module):
    """Each token goes to two of eight experts."""

    def __init__(self, held=8):
        super().__init__()
        self.router = nn.Linear(8, 8, bias=False)
        self.up = nn.Parameter(torch.randn(held, 8, 12) / 3)
        self.down = nn.Parameter(torch.randn(held, 12, 8) / 3)

    def route(self, x):
        return self.router(x).softmax(-1).topk(2)

    def forward(self, x):
        return run_experts(x, *self.route(x), self.up, self.down)


def run_experts(x, shares, ids, up, down):
    """An id that is not an index into the weights is skipped."""
    out = torch.zeros_like(x)
    for expert in range(len(up)):
        tokens, slots = torch.where(ids == expert)
        y = F.silu(x[tokens] @ up[expert]) @ down[expert]
        out = out.index_add(0, tokens, y * shares[tokens, slots, None])
    return out


EXPERTS = {"up": Shard(0), "down": Shard(0)}


def check_serving(ctx, forward):
    pair = placed(ctx, Moe(8 // ctx.world)), placed(ctx, Moe())
    options = {"param_layouts": EXPERTS, "load": True, "backward": False}
    check(*pair, data(ctx, 24, 8), parallel_call=forward, **options)


def expert_map(ctx):
    held = 8 // ctx.world
    local = torch.full((8,), -1, device=ctx.device)
    local[ctx.rank * held : (ctx.rank + 1) * held] = torch.arange(held)
    return local


@twins
def test_expert_map_passed_as_a_mask(ctx, bug):
    """ROCm/ATOM#887: a kernel that wants a mask of 0 and 1 is given the table of local ids."""
    table = expert_map(ctx)

    def fused_moe(moe, x, shares, ids, mask):
        local = torch.where(mask == 1, (mask == 1).cumsum(0) - 1, -1)
        return run_experts(x, shares, local[ids], moe.up, moe.down)

    def forward(moe, x):
        mask = table if bug else (table >= 0).long()  # fault
        return kernels.all_reduce(fused_moe(moe, x, *moe.route(x), mask))

    check_serving(ctx, forward)


@twins(world=4)
def test_global_ids_index_the_local_experts(ctx, bug):
    """vllm-project/vllm-gaudi#1796: ids are never made local, so only rank 0's experts run."""
    table = expert_map(ctx)

    def forward(moe, x):
        shares, ids = moe.route(x)
        ids = torch.where(table[ids] >= 0, ids if bug else table[ids], -1)  # fault
        return kernels.all_reduce(run_experts(x, shares, ids, moe.up, moe.down))

    check_serving(ctx, forward)


@twins
def test_remote_experts_masked_with_zero(ctx, bug):
    """huggingface/transformers#40545: other ranks' ids are masked with 0, which is an expert."""

    def forward(moe, x):
        shares, ids = moe.route(x)
        held = len(moe.up)
        ids = (ids % held).masked_fill(ids // held != ctx.rank, 0 if bug else held)  # fault
        return kernels.all_reduce(run_experts(x, shares, ids, moe.up, moe.down))

    check_serving(ctx, forward)


@twins
def test_local_map_without_gradient_placements(ctx, bug):
    """pytorch/torchtitan#4054: the experts' input gradients are partial, but taken for whole."""
    oracle = placed(ctx, Moe())
    parallel = copy.deepcopy(oracle)
    whole, partial, columns, rows = [dt.Replicate()], [dt.Partial()], [dt.Shard(2)], [dt.Shard(1)]
    parallel.up = nn.Parameter(dt.distribute_tensor(parallel.up.data, ctx.mesh, columns))
    parallel.down = nn.Parameter(dt.distribute_tensor(parallel.down.data, ctx.mesh, rows))
    experts = local_map(
        run_experts,
        out_placements=partial,
        in_placements=(whole, whole, whole, columns, rows),
        in_grad_placements=None if bug else (partial, partial, whole, columns, rows),  # fault
        device_mesh=ctx.mesh,
    )

    def forward(moe, x):
        routed = [dt.DTensor.from_local(each, ctx.mesh, whole) for each in (x, *moe.route(x))]
        return experts(*routed, moe.up, moe.down).full_tensor()

    check(parallel, oracle, ctx.randn(24, 8), parallel_call=forward)


@twins
def test_expert_gradients_are_not_averaged(ctx, bug):
    """pytorch/pytorch#160285: with expert parallelism of 2, the experts' gradients are doubled."""

    def parallel_loss(moe, x):
        tokens, shares, ids = (kernels.all_gather(each, 0) for each in (x, *moe.route(x)))
        out = run_experts(tokens, shares, ids - ctx.rank * len(moe.up), moe.up, moe.down)
        return F.mse_loss(kernels.reduce_scatter(out, 0), x)

    def finish_gradients(moe):
        dist.all_reduce(moe.router.weight.grad)
        for weight in [moe.router.weight] if bug else moe.parameters():  # fault
            weight.grad /= ctx.world

    check_training(
        placed(ctx, Moe(4)),
        placed(ctx, Moe()),
        [data(ctx, 24, 8) for _ in range(3)],
        loss=lambda moe, x: F.mse_loss(moe(x), x),
        parallel_loss=parallel_loss,
        after_backward=finish_gradients,
        optimizer=SGD,
        input_layouts=Shard(0),
        param_layouts=EXPERTS,
        load=True,
    )


class Engine(Trainer):
    """One stage of a pipeline, whose parameters keep the whole model's names."""

    def __init__(self, stage):
        self.stage, self.optimizer = stage, SGD(stage.parameters())

    def params(self):
        return dict(self.stage.named_parameters())

    def grads(self):
        return {name: weight.grad for name, weight in self.params().items()}

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        return StepInfo()


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.layers = nn.ModuleDict({str(n): nn.Linear(8, 8) for n in range(2)})

    def body(self, x):
        for layer in self.layers.values():
            x = x + layer(x).tanh()
        return x

    def forward(self, ids):
        return F.linear(self.body(self.embed(ids)), self.embed.weight)


def next_token(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


@twins
def test_tied_embedding_trained_apart(ctx, bug):
    """uw-syfi/piper#13: the first and last stages never sum their tied weight's gradients."""

    class Pipeline(Engine):
        def backward(self, microbatches):
            (ids,), stage, loss = microbatches, self.stage, None
            if ctx.rank == 0:
                hidden = stage.body(stage.embed(ids))
                dist.send(hidden.detach(), 1)
                dist.recv(grad := torch.empty_like(hidden), 1)
                hidden.backward(grad)
            else:
                dist.recv(hidden := stage.embed.weight.new_empty(*ids.shape, 8), 0)
                logits = F.linear(stage.body(hidden.requires_grad_()), stage.embed.weight)
                (loss := next_token(logits, ids)).backward()
                dist.send(hidden.grad, 0)
            if not bug:
                dist.all_reduce(stage.embed.weight.grad)  # fault
            return loss

    stage = copy.deepcopy(oracle := placed(ctx, TiedModel()))
    del stage.layers[str(1 - ctx.rank)]
    check_training(
        Pipeline(stage),
        oracle,
        [ctx.randint(20, (4, 9)) for _ in range(3)],
        loss=lambda model, ids: next_token(model(ids), ids),
        optimizer=SGD,
    )


@twins
def test_last_stage_skips_the_tied_weight(ctx, bug):
    """sgl-project/sglang#15890: the embedding counts as layer 0, so the head is never loaded."""

    def load_weights(stage, checkpoint):
        own = stage.state_dict()
        for name, weight in checkpoint.items():
            layer = int(name.split(".")[1]) if name.startswith("layers.") else 0
            if layer == ctx.rank or (name == "embed.weight" and not bug):  # fault
                own[name].copy_(weight)

    def forward(stage, ids):
        if ctx.rank == 0:
            dist.send(stage.body(stage.embed(ids)).detach(), 1)
            return None
        dist.recv(hidden := stage.embed.weight.new_empty(*ids.shape, 8), 0)
        return F.linear(stage.body(hidden), stage.embed.weight)

    oracle, stage = placed(ctx, TiedModel()), placed(ctx, TiedModel())
    del stage.layers[str(1 - ctx.rank)]
    load_weights(stage, oracle.state_dict())
    options = {"output_layouts": OnRank(-1), "backward": False}
    check(stage, oracle, ctx.randint(20, (4, 9)), parallel_call=forward, **options)


@twins
def test_schedule_rescales_what_has_accumulated(ctx, bug):
    """pytorch/torchtitan#1732: each run of the schedule divides the earlier runs' gradients too."""
    chunks, runs = 2, 2

    def scaled_loss(out, target):
        return F.mse_loss(out, target) / (runs if bug else runs * chunks)

    class Pipeline(Engine):
        def __init__(self, layers):
            super().__init__(layers)
            stage = PipelineStage(layers, ctx.rank, ctx.world, ctx.device)
            self.schedule = ScheduleGPipe(stage, chunks, scaled_loss, scale_grads=bug)  # fault

        def backward(self, microbatches):
            losses = []
            for x, target in microbatches:
                if ctx.rank == 0:
                    self.schedule.step(x)
                else:
                    self.schedule.step(target=target, losses=(own := []))
                    losses += own
            return torch.stack(losses).sum().detach() / (chunks if bug else 1) if losses else None

    layers = copy.deepcopy(oracle := mlp(ctx))
    engine = Pipeline(layers[2:] if ctx.rank else layers[:2])
    check_training(engine, oracle, batches(ctx), loss=regression, optimizer=SGD, accumulate=runs)


@twins(world=3)
def test_every_micro_batch_is_the_first(ctx, bug):
    """ooples/AiDotNet#845: the schedule feeds every micro-batch the same input and target."""
    first, last = ctx.rank == 0, ctx.rank == ctx.world - 1

    class Pipeline(Engine):
        def backward(self, microbatches):
            pending = []
            for index in range(len(microbatches)):
                x, target = microbatches[0 if bug else index]  # fault
                if not first:
                    dist.recv(x := torch.empty_like(x), ctx.rank - 1)
                    x.requires_grad_()
                y = self.stage(x)
                if not last:
                    dist.send(y.detach(), ctx.rank + 1)
                pending.append((x, F.mse_loss(y, target) / len(microbatches) if last else y))
            for x, y in pending:
                grad = torch.ones_like(y)
                if not last:
                    dist.recv(grad, ctx.rank + 1)
                y.backward(grad)
                if not first:
                    dist.send(x.grad, ctx.rank - 1)
            return sum(y.detach() for _, y in pending) if last else None

    layers = [nn.Sequential(nn.Linear(8, width), nn.Tanh()) for width in (8, 8, 6)]
    oracle = placed(ctx, nn.Sequential(*layers))
    engine = Pipeline(copy.deepcopy(oracle)[ctx.rank : ctx.rank + 1])
    check_training(engine, oracle, batches(ctx), loss=regression, optimizer=SGD, accumulate=4)
