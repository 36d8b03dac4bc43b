"""DTensor's losses in torch 2.13. Every ratio that this prints should be 1."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

mesh = init_device_mesh("cpu", (2,))


def compare(name, function, rows):
    torch.manual_seed(0)
    x, y = torch.rand(rows, 6, requires_grad=True), torch.rand(rows, 6)
    dx, dy = (distribute_tensor(each.detach(), mesh, [Shard(0)]) for each in (x, y))
    plain, sharded = function(x, y), function(dx.requires_grad_(), dy).full_tensor()
    plain.backward(), sharded.backward()
    ratio = dx.grad.full_tensor().norm() / x.grad.norm()
    if dist.get_rank() == 0:
        print(f"{name}, {rows} rows: value x {sharded / plain:.4f}, gradient x {ratio:.4f}")


for name in ["mse", "smooth_l1", "huber", "soft_margin"]:
    for rows in (8, 7):
        compare(f"{name}_loss", getattr(F, f"{name}_loss"), rows)
for name in ("binary_cross_entropy", "binary_cross_entropy_with_logits"):
    for rows in (8, 7):
        compare(name, getattr(F, name), rows)
compare("ignore_index", lambda x, y: F.cross_entropy(x, y.argmax(1), ignore_index=0), 8)
compare("weight", lambda x, y: F.cross_entropy(x, y.argmax(1), y.sum(0) ** 4), 8)
compare("infinity norm", lambda x, y: torch.linalg.vector_norm(x, torch.inf), 8)
dist.destroy_process_group()
