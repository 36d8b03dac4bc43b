"""Dion2's global selection at commit 0a059a4, sharded and not. Both errors should be 0."""

import torch
import torch.distributed as dist
from dion import Dion2
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

mesh = init_device_mesh("cpu", (2,))
torch.compiler.set_stance("force_eager")


def update(gradient, mesh=None):
    weight = torch.nn.Parameter(torch.zeros_like(gradient))
    weight.grad = gradient
    Dion2([weight], mesh, selection_scope="global").step()
    return weight.detach().full_tensor() if mesh else weight.detach()


for shape in ((32, 16), (16, 32)):
    torch.manual_seed(0)
    gradient = torch.randn(shape)
    one, two = update(gradient.clone()), update(distribute_tensor(gradient, mesh, [Shard(0)]), mesh)
    if dist.get_rank() == 0:
        moved = [(int(each.any(1).sum()), int(each.any(0).sum())) for each in (one, two)]
        print(f"{shape}: error {(two - one).norm() / one.norm():.2f}; rows, columns moved {moved}")
dist.destroy_process_group()
