"""FSDP2 over tensor parallelism, with batches made in the loop and a clip written by hand."""

import argparse
import os

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

parser = argparse.ArgumentParser()
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--fault", default="")
args = parser.parse_args()

world = int(os.environ["WORLD_SIZE"])
assert world % args.tp == 0, "--tp must divide the world"
mesh = init_device_mesh("cuda", (world // args.tp, args.tp), mesh_dim_names=("dp", "tp"))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64), nn.Linear(32, 16)

    def forward(self, x):
        if args.fault == "gate":  # each rank takes the halves of its own shard
            gate, value = self.up(x).chunk(2, -1)
        else:
            gate, value = self.up(x).unflatten(-1, (-1, 2)).unbind(-1)
        return x + self.down(gate.sigmoid() * value)


torch.manual_seed(0)
with torch.device("meta"):
    model = nn.Sequential(nn.Linear(8, 16), Block(), Block(), nn.Linear(16, 3))
for block in model[1], model[2]:
    parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(block, mesh=mesh["dp"])
fully_shard(model, mesh=mesh["dp"])
model.to_empty(device="cuda")
for layer in model.modules():
    if isinstance(layer, nn.Linear):
        layer.reset_parameters()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)

reader = mesh.get_rank() if args.fault == "reader" else mesh["dp"].get_local_rank()
for step in range(10):
    torch.manual_seed(100 * step + reader)
    x = torch.randn(6, 8, device="cuda")
    (model(x) - x[:, :3].sin()).square().mean().backward()
    if args.fault == "doubled" and world > 1:
        model[3].bias.grad.mul_(2)
    gradients = [parameter.grad for parameter in model.parameters()]
    pieces = [each.to_local() if args.fault == "clip" else each.full_tensor() for each in gradients]
    norm = torch.cat([piece.flatten() for piece in pieces]).norm().item()
    for gradient in gradients:
        gradient.mul_(min(1.0, 0.05 / norm))
    optimizer.step()
    optimizer.zero_grad()
