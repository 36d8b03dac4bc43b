"""Faults of expert and pipeline parallelism. Each docstring names its report."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fresh_parts import ROWS, SGD, Engine, batches, data, mlp, placed, regression, twins
from torch import nn

from parcheck import OnRank, Shard, check, check_training, kernels

EXPERTS = {"param_layouts": {"up": Shard(0), "down": Shard(0), "bias": Shard(0)}, "load": True}


class Moe(nn.Module):
    """Each token goes to two of eight experts."""

    def __init__(self, held=8):
        super().__init__()
        self.router = nn.Linear(8, 8, bias=False)
        self.up = nn.Parameter(torch.randn(held, 8, 12) / 3)
        self.down = nn.Parameter(torch.randn(held, 12, 8) / 3)
        self.bias = nn.Parameter(torch.randn(held, 8) / 3)

    def route(self, x):
        return self.router(x).softmax(-1).topk(2)

    def experts(self, x, shares, ids):
        """An id that is not an index into the weights is skipped."""
        out = torch.zeros_like(x)
        for expert in range(len(self.up)):
            tokens, slots = torch.where(ids == expert)
            y = F.silu(x[tokens] @ self.up[expert]) @ self.down[expert] + self.bias[expert]
            out = out.index_add(0, tokens, y * shares[tokens, slots, None])
        return out

    def forward(self, x):
        return self.experts(x, *self.route(x))


@twins(dtype="bfloat16")
def test_down_bias_not_weighted_by_the_router(ctx, bug):
    """NVIDIA-NeMo/Automodel#2591: shares are applied at the activation, so not to the bias."""

    def grouped(moe, x, shares, ids):
        x, shares, ids = (kernels.gather(each, 0) for each in (x, shares, ids))
        out = torch.zeros_like(x)
        for expert in range(len(moe.up)):
            tokens, slots = torch.where(ids == ctx.rank * len(moe.up) + expert)
            share = shares[tokens, slots, None]
            y = (F.silu(x[tokens] @ moe.up[expert]) * share) @ moe.down[expert]
            y = y + (moe.bias[expert] if bug else moe.bias[expert] * share)  # fault
            out.index_add_(0, tokens, y)
        return kernels.reduce_scatter(out, 0)

    pair = placed(ctx, Moe(4)), placed(ctx, Moe())
    inputs = data(ctx, 24, 8), *data(ctx, 24, 8).softmax(-1).topk(2)
    calls = {"call": Moe.experts, "parallel_call": grouped}
    check(*pair, inputs, backward=False, **calls, **EXPERTS, **ROWS)


@twins
def test_router_gradient_is_partial(ctx, bug):
    """pytorch/torchtitan#2416: the scores weigh partial results, and their gradient is partial."""

    def forward(moe, x):
        shares, ids = moe.route(x)
        shares = shares if bug else kernels.copy(shares)  # fault
        return kernels.all_reduce(moe.experts(kernels.copy(x), shares, ids))

    pair = placed(ctx, Moe()), placed(ctx, Moe())
    pair[0].up = nn.Parameter(pair[0].up[:, :, :6].clone())
    pair[0].down = nn.Parameter(pair[0].down[:, :6].clone())
    for moe in pair:
        del moe.bias
        moe.bias = [0] * 8
    layouts = {"up": Shard(2), "down": Shard(1)}
    check(*pair, ctx.randn(32, 8), parallel_call=forward, param_layouts=layouts, load=True)


@twins
def test_each_rank_picks_its_own_replica(ctx, bug):
    """sgl-project/sglang#32962: an expert with two replicas runs on both, and is summed twice."""
    placement = [0, 1, 2, 3, 6, 4, 5, 6, 7, 1]

    def nearest(expert):
        slots = [slot for slot, held in enumerate(placement) if held == expert]
        own = [slot for slot in slots if slot // 5 == ctx.rank]
        return (own or slots)[0] if bug else slots[0]  # fault

    def forward(moe, x):
        shares, ids = moe.route(x)
        slots = ids.new_tensor([nearest(expert) for expert in range(8)])[ids] - ctx.rank * 5
        held = ids.new_tensor(placement[ctx.rank * 5 :][:5])
        ids = held[slots.clamp(0, 4)].where((slots >= 0) & (slots < 5), -1)
        return kernels.all_reduce(moe.experts(x, shares, ids))

    oracle = placed(ctx, Moe())
    check(copy.deepcopy(oracle), oracle, data(ctx, 32, 8), parallel_call=forward, backward=False)


@twins(world=4)
def test_expert_map_zeroed_with_the_weights(ctx, bug):
    """vllm-project/vllm#47206: dummy initialisation zeroes the map, a persistent buffer."""

    class Sharded(Moe):
        def __init__(self):
            super().__init__(held=2)
            local = torch.arange(8) - 2 * ctx.rank
            local = local.where((local >= 0) & (local < 2), -1)
            self.register_buffer("expert_map", local, persistent=bug)  # fault

        def forward(self, x):
            shares, ids = self.route(x)
            return kernels.all_reduce(self.experts(x, shares, self.expert_map[ids]))

    model = placed(ctx, Sharded())
    for tensor in model.state_dict().values():
        tensor.uniform_(-1e-3, 1e-3) if tensor.is_floating_point() else tensor.zero_()  # fault
    check(model, placed(ctx, Moe()), data(ctx, 24, 8), backward=False, **EXPERTS)


def stage_of(ctx, layers):
    return copy.deepcopy(layers)[2:] if ctx.rank else copy.deepcopy(layers)[:2]


@twins
def test_outputs_left_in_micro_batch_order(ctx, bug):
    """NovaSky-AI/SkyRL#2096: results stay in the order of the token-balanced micro-batches."""

    def forward(stage, x, lengths):
        order, outputs = lengths.argsort(descending=True, stable=True), []
        microbatches = [order[n::3] for n in range(3)]
        for rows in microbatches:
            if ctx.rank == 0:
                dist.send(stage(x[rows]).detach(), 1)
            else:
                dist.recv(hidden := x.new_empty(len(rows), 12), 0)
                outputs.append(stage(hidden))
        if ctx.rank == 0:
            return None
        out = torch.cat(outputs)
        return out if bug else out[torch.cat(microbatches).argsort()]  # fault

    oracle, lengths = mlp(ctx), (data(ctx, 12).abs() * 50).long()
    calls = {"call": lambda model, x, _: model(x), "parallel_call": forward}
    options = {"output_layouts": OnRank(-1), "backward": False}
    check(stage_of(ctx, oracle), oracle, (data(ctx, 12, 8), lengths), **calls, **options)


@twins
def test_activation_received_over_an_unsent_gradient(ctx, bug):
    """deepspeedai/DeepSpeed#2800: a receive reuses the buffer whose gradient is still to go."""

    class Pipeline(Engine):
        def first(self, microbatches):
            outputs = [self.model(x) for x, _ in microbatches]
            dist.send(outputs[0].detach(), 1)
            for n, hidden in enumerate(outputs, 1):
                if n < len(outputs):
                    dist.send(outputs[n].detach(), 1)
                dist.recv(grad := torch.empty_like(hidden), 1)
                hidden.backward(grad)

        def last(self, microbatches):
            count, total = 1 if bug else 2, 0  # fault
            buffers = [data(ctx, 4, 12).requires_grad_() for _ in range(count)]
            for n, (_, target) in enumerate(microbatches):
                hidden = buffers[n % count]
                dist.recv(hidden.detach(), 0)
                hidden.grad = torch.zeros_like(hidden)
                if n:
                    dist.send(buffers[(n - 1) % count].grad, 0)  # fault
                (loss := F.mse_loss(self.model(hidden), target) / len(microbatches)).backward()
                total += loss.detach()
            dist.send(hidden.grad, 0)
            return total

        def backward(self, microbatches):
            return self.last(microbatches) if ctx.rank else self.first(microbatches)

    engine = Pipeline(stage_of(ctx, oracle := mlp(ctx)))
    check_training(engine, oracle, batches(ctx), loss=regression, optimizer=SGD, accumulate=4)


@twins
def test_next_chunk_overwrites_a_send_in_flight(ctx, bug):
    """vllm-project/vllm#54962: the next forward pass starts before the last one's sends end."""

    def first(stage, x):
        output, sends = x.new_empty(4, 12), []
        for chunk in x.split(4):
            if sends and not bug:
                sends.pop().wait()  # fault
            output.copy_(stage(chunk).detach())  # fault
            sends.append(dist.isend(output, 1))
        for send in sends:
            send.wait()

    def last(stage, x):
        outputs = []
        for chunk in x.split(4):
            dist.recv(hidden := x.new_empty(len(chunk), 12), 0)
            outputs.append(stage(hidden))
        return torch.cat(outputs)

    oracle, options = mlp(ctx), {"output_layouts": OnRank(-1), "backward": False}
    forward = last if ctx.rank else first
    check(stage_of(ctx, oracle), oracle, data(ctx, 16, 8), parallel_call=forward, **options)


@twins
def test_loss_normalised_after_the_schedule(ctx, bug):
    """pytorch/torchtitan#4194: the summed loss is divided by the tokens only after backward."""

    def summed(logits, labels):
        return F.cross_entropy(logits, labels, reduction="sum")

    class Pipeline(Engine):
        def schedule(self, x, labels, divisor):
            if ctx.rank == 0:
                dist.send((hidden := self.model(x)).detach(), 1)
                dist.recv(grad := torch.empty_like(hidden), 1)
                return hidden.backward(grad)
            dist.recv(hidden := x.new_empty(len(x), 12), 0)
            (loss := summed(self.model(hidden.requires_grad_()), labels) / divisor).backward()
            dist.send(hidden.grad, 0)
            return loss.detach()

        def backward(self, microbatches):
            ((x, labels),) = microbatches
            tokens = (labels != -100).sum()
            parts = zip(x.chunk(2), labels.chunk(2), strict=True)
            losses = [self.schedule(*part, 1 if bug else tokens) for part in parts]  # fault
            return sum(losses) / (tokens if bug else 1) if ctx.rank else None

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    labelled = [(x, y.argmax(-1).where(y[:, 0] > -0.7, -100)) for x, y in batches(ctx)]
    engine = Pipeline(stage_of(ctx, oracle := mlp(ctx)))
    check_training(engine, oracle, labelled, loss=loss, optimizer=SGD)
