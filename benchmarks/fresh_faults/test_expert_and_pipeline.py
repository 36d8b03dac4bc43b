"""Faults of expert and pipeline parallelism. Each docstring names its report."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fresh_parts import ROWS, SGD, Engine, batches, data, mlp, placed, positions, twins
from torch import nn

from parcheck import OnRank, Shard, check, check_training, kernels

EXPERTS = {"up": Shard(0), "down": Shard(0)}
SERVING = {"param_layouts": EXPERTS, "load": True, "backward": False}
LAST_STAGE = {"output_layouts": OnRank(-1), "backward": False}


def run_experts(x, shares, ids, up, down):
    """An id that is not an index into the weights is skipped."""
    out = torch.zeros_like(x)
    for expert in range(len(up)):
        tokens, slots = torch.where(ids == expert)
        y = F.silu(x[tokens] @ up[expert]) @ down[expert]
        out = out.index_add(0, tokens, y * shares[tokens, slots, None])
    return out


class Moe(nn.Module):
    """Each token goes to two of eight experts."""

    def __init__(self, held=8):
        super().__init__()
        self.router = nn.Linear(8, 8, bias=False)
        self.up = nn.Parameter(torch.randn(held, 8, 12) / 3)
        self.down = nn.Parameter(torch.randn(held, 12, 8) / 3)

    def route(self, x):
        return self.router(x).softmax(-1).topk(2)

    def forward(self, x, first=0):
        shares, ids = self.route(x)
        return run_experts(x, shares, ids - first, self.up, self.down)


@twins(world=4)
def test_combine_reads_the_dispatched_ids(ctx, bug):
    """vllm-project/vllm#52639: results are fetched by other ranks' routing, not by our own."""

    def combine(results, ids, held):
        from_each = kernels.all_to_all(results.unflatten(0, (1, ctx.world, -1)), 1, 0)[:, 0]
        visited = ids[: from_each.size(1)] // held == positions(ctx, ctx.world)[:, None, None]
        return (from_each * visited.any(-1, keepdim=True)).sum(0)

    def forward(moe, x):
        shares, own_ids = moe.route(x)
        tokens, shares, ids = (kernels.gather(each, 0) for each in (x, shares, own_ids))
        results = run_experts(tokens, shares, ids - ctx.rank * len(moe.up), moe.up, moe.down)
        return combine(results, ids if bug else own_ids, len(moe.up))  # fault

    pair = placed(ctx, Moe(2)), placed(ctx, Moe())
    check(*pair, data(ctx, 24, 8), parallel_call=forward, **SERVING, **ROWS)


@twins
def test_second_copy_of_an_expert_is_not_filled(ctx, bug):
    """vllm-project/vllm#18343: an expert placed twice on a rank is moved into one slot only."""
    old, new = [[0, 1, 2, 3, 4], [4, 5, 6, 7, 0]], [[0, 1, 6, 6, 4], [2, 5, 3, 7, 0]]

    def rebalanced(weight):
        everyone, held = kernels.gather(weight, 0), old[0] + old[1]
        weight, received = weight.clone(), {}
        for slot, expert in enumerate(new[ctx.rank]):
            if expert not in received:
                weight[slot], received[expert] = everyone[held.index(expert)], slot
            elif not bug:
                weight[slot] = weight[received[expert]]  # fault
        return weight

    def parallel(x, shares, ids, up, down):
        up, down = rebalanced(up[old[ctx.rank]]), rebalanced(down[old[ctx.rank]])
        placement = new[0] + new[1]
        slots = [[n for n, held in enumerate(placement) if held == expert] for expert in range(8)]
        replicas = ids.new_tensor([[each[0], each[-1]] for each in slots])
        physical = replicas[ids, positions(ctx, len(x))[:, None] % 2]
        return kernels.all_reduce(run_experts(x, shares, physical - ctx.rank * 5, up, down))

    routing = data(ctx, 32, 8).softmax(-1).topk(2)
    inputs = data(ctx, 32, 8), *routing, data(ctx, 8, 8, 12) / 3, data(ctx, 8, 12, 8) / 3
    check(parallel, run_experts, inputs)


class LatentMoe(Moe):
    def __init__(self, held=8):
        super().__init__(held)
        self.norm, self.widen = nn.RMSNorm(8, eps=1e-5), nn.Linear(8, 16, bias=False)

    def transform(self, routed):
        return self.widen(self.norm(routed))


@twins
def test_partial_results_normalised_before_their_sum(ctx, bug):
    """vllm-project/vllm-ascend#14345: an RMSNorm is applied to each rank's partial result."""

    def forward(moe, x):
        routed = moe(x, first=ctx.rank * len(moe.up))
        reduce_early = not bug
        out = moe.transform(kernels.all_reduce(routed) if reduce_early else routed)  # fault
        return out if reduce_early else kernels.all_reduce(out)

    pair = placed(ctx, LatentMoe(4)), placed(ctx, LatentMoe())
    calls = {"call": lambda moe, x: moe.transform(moe(x)), "parallel_call": forward}
    check(*pair, data(ctx, 24, 8), **calls, **SERVING)


class AttachLoss(torch.autograd.Function):
    """Passes a tensor on, and gives an auxiliary loss the gradient 1."""

    @staticmethod
    def forward(_, x, loss):
        return x.clone()

    @staticmethod
    def backward(_, grad):
        return grad, grad.new_ones(())


@twins
def test_z_loss_scaled_by_the_local_tokens(ctx, bug):
    """NVIDIA/Megatron-LM#5047: with a per-token loss, the router's loss shrinks with the ranks."""

    def z_loss(moe, x):
        return 0.01 * moe.router(x).logsumexp(-1).square().mean()

    def loss(moe, x):
        return AttachLoss.apply((moe(x) - x).square().sum(-1).mean(), z_loss(moe, x))

    def parallel_loss(moe, x):
        share = z_loss(moe, x) / ctx.world
        scale = len(x) if bug else len(x) * ctx.world  # fault
        errors = (moe(x) - x).square().sum(-1)
        errors.register_hook(lambda grad: grad * len(x))
        return AttachLoss.apply(errors.mean(), share * scale)

    def finalize(moe):
        for weight in moe.parameters():
            dist.all_reduce(weight.grad)
            weight.grad /= 48

    oracle = placed(ctx, Moe())
    check_training(
        copy.deepcopy(oracle),
        oracle,
        [data(ctx, 48, 8) for _ in range(3)],
        loss=loss,
        parallel_loss=parallel_loss,
        after_backward=finalize,
        optimizer=SGD,
        input_layouts=Shard(0),
    )


class Stack(nn.Module):
    def __init__(self, layer, count):
        super().__init__()
        self.layers = nn.ModuleDict({str(n): layer() for n in range(count)})

    def stage(self, index, count):
        stage = copy.deepcopy(self)
        for name in self.layers:
            if int(name) * count // len(self.layers) != index:
                del stage.layers[name]
        return stage


def receive(like):
    if dist.get_rank() == 0:
        return like
    dist.recv(hidden := torch.empty_like(like), dist.get_rank() - 1)
    return hidden


def pass_on(hidden):
    if dist.get_rank() == dist.get_world_size() - 1:
        return hidden
    return dist.send(hidden.detach().contiguous(), dist.get_rank() + 1)


@twins(world=4, mesh={"pp": 2, "tp": 2})
def test_scattered_residual_sent_as_if_replicated(ctx, bug):
    """vllm-project/vllm#24021: each rank sends a slice of a residual that differs between ranks."""
    (pp, tp), group = ctx.mesh.get_coordinate(), ctx.mesh.get_group("tp")

    def layers(model, x):
        for layer in model.layers.values():
            x = x + layer(x).tanh()
        return x

    def forward(stage, x):
        sliced = bug  # A replicated tensor may travel in slices, which the next stage gathers.
        if pp == 0:
            residual = layers(stage, x).detach()
            dist.send(residual.chunk(2)[tp] if sliced else residual, ctx.rank + 2)  # fault
            return None
        dist.recv(residual := torch.empty_like(x.chunk(2)[tp] if sliced else x), ctx.rank - 2)
        return layers(stage, kernels.gather(residual, 0, group=group) if sliced else residual)

    oracle = placed(ctx, Stack(lambda: nn.Linear(8, 8), 4))
    check(
        oracle.stage(pp, 2),
        oracle,
        data(ctx, 16, 8),
        call=layers,
        parallel_call=forward,
        input_layouts=Shard(0, axis="tp"),
        output_layouts=OnRank(-1, axis="pp") & Shard(0, axis="tp"),
        backward=False,
    )


@twins
def test_streams_merged_at_every_stage(ctx, bug):
    """vllm-project/vllm-ascend#9473: the head that merges the streams runs at each boundary."""

    def expand(x):
        return x[:, None].repeat(1, 4, 1)

    def layers(model, streams):
        gains = (positions(ctx, 4, 1) / 4).to(streams)[:, None]
        for layer in model.layers.values():
            streams = streams + gains * layer(streams).tanh()
        return streams

    def forward(stage, x):
        streams = layers(stage, receive(expand(x)))
        if ctx.rank == ctx.world - 1:
            return streams.mean(1)
        return pass_on(expand(streams.mean(1)) if bug else streams)  # fault

    def whole(model, x):
        return layers(model, expand(x)).mean(1)

    oracle = placed(ctx, Stack(lambda: nn.Linear(8, 8), 4))
    stage = oracle.stage(ctx.rank, ctx.world)
    check(stage, oracle, data(ctx, 10, 8), call=whole, parallel_call=forward, **LAST_STAGE)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).chunk(3, -1)
        return x + F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)


@twins(world=3)
def test_middle_stage_gets_no_mask(ctx, bug):
    """NVIDIA/Megatron-LM#752: only the first and last stages read the batch, and its mask."""

    def layers(model, x, mask):
        for layer in model.layers.values():
            x = layer(x, mask)
        return x

    def forward(stage, x, mask):
        in_the_middle = 0 < ctx.rank < ctx.world - 1
        mask = None if bug and in_the_middle else mask  # fault
        return pass_on(layers(stage, receive(x), mask))

    documents = positions(ctx, 12) // 5
    inputs = data(ctx, 2, 12, 8), (documents[:, None] == documents).tril()
    oracle = placed(ctx, Stack(Attention, 3))
    stage = oracle.stage(ctx.rank, ctx.world)
    check(stage, oracle, inputs, call=layers, parallel_call=forward, **LAST_STAGE)


@twins
def test_window_pattern_read_by_the_local_layer(ctx, bug):
    """NVIDIA/TensorRT-LLM#17466: the model's pattern of windows restarts on every stage."""
    windows = 4, 16

    def layers(model, x):
        distance = positions(ctx, x.size(1))[:, None] - positions(ctx, x.size(1))
        for local, (name, layer) in enumerate(model.layers.items()):
            window = windows[(local if bug else int(name)) % len(windows)]  # fault
            x = layer(x, (distance >= 0) & (distance < window))
        return x

    def forward(stage, x):
        return pass_on(layers(stage, receive(x)))

    oracle = placed(ctx, Stack(Attention, 6))
    stage = oracle.stage(ctx.rank, ctx.world)
    check(stage, oracle, data(ctx, 2, 16, 8), call=layers, parallel_call=forward, **LAST_STAGE)


@twins
def test_hooks_pile_up_on_the_receive_buffer(ctx, bug):
    """pytorch/pytorch#185331: a stage is handed the same buffer each step, with its old hooks."""

    def head_loss(head, hidden, target):
        hidden.register_hook(lambda grad: grad * 0.5)
        return F.mse_loss(head(hidden), target)

    class Pipeline(Engine):
        def __init__(self, layers):
            super().__init__(layers)
            self.buffer = torch.zeros(16, 12, device=ctx.device, requires_grad=True)

        def backward(self, microbatches):
            ((x, target),) = microbatches
            if ctx.rank == 0:
                dist.send((hidden := self.model(x)).detach(), 1)
                dist.recv(grad := torch.empty_like(hidden), 1)
                return hidden.backward(grad)
            dist.recv(self.buffer.detach(), 0)
            hidden = self.buffer if bug else self.buffer.detach().requires_grad_()  # fault
            hidden.grad = None
            (loss := head_loss(self.model, hidden, target)).backward()
            dist.send(hidden.grad, 0)
            return loss.detach()

    def loss(model, batch):
        return head_loss(model[2:], model[:2](batch[0]), batch[1])

    layers = copy.deepcopy(oracle := mlp(ctx))
    engine = Pipeline(layers[2:] if ctx.rank else layers[:2])
    check_training(engine, oracle, batches(ctx), loss=loss, optimizer=SGD)
