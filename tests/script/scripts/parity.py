"""One training loop with a choice of faults. Run it as a script, or give it to check_training."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

STEPS, ROWS = 3, 16


def build(case, is_parallel):
    fault = case if is_parallel else ""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
    if fault == "frozen":
        model[0].weight.requires_grad_(False)
    if fault == "tied" or (case == "untied" and not is_parallel):
        model[2].weight = model[0].weight
    if fault == "untied":
        model[2].weight.data.copy_(model[0].weight)
    if fault == "dtype" and dist.get_rank() == 1:
        model[4].double()
        model[4].register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    return model.bfloat16() if case == "coarse" else model


def batches(case):
    data = torch.randn(STEPS, ROWS, 8, generator=torch.Generator().manual_seed(1))
    return list(data.bfloat16() if case == "coarse" else data)


def loss_of(model, x):
    return (model(x).float() - x[:, :4].float().sin()).square().mean()


def optimizer_of(case, parameters, decay=0.0):
    return torch.optim.SGD(parameters, lr=2e-3 if case == "coarse" else 0.1, weight_decay=decay)


class Loop:
    """Data parallelism by hand, over every axis of a mesh."""

    def __init__(self, case, mesh):
        self.mesh, self.fault = mesh, case if mesh.size() > 1 else ""
        self.model = build(case, mesh.size() > 1)
        decay = 0.01 if self.fault == "setting" else 0.0
        self.optimizer = optimizer_of(case, self.model.parameters(), decay)

    def backward(self, microbatches):
        loss = loss_of(self.model, *microbatches)
        if self.fault == "loss":
            loss = loss + 0.37
        loss.backward()
        for axis in self.mesh.mesh_dim_names:
            if (self.fault, axis) != ("axis", "sp"):
                self._average(self.mesh[axis])
        return loss.detach()

    def _average(self, axis):
        for gradient in filter(torch.is_tensor, self.grads().values()):
            total = gradient.float()
            dist.all_reduce(total, group=axis.get_group())
            gradient.copy_(total if self.fault == "summed" else total / axis.size())

    def grads(self):
        return {name: weight.grad for name, weight in self.params().items()}

    def step(self):
        self.optimizer.step()
        if self.fault != "uncleared":
            self.optimizer.zero_grad()

    def params(self):
        return dict(self.model.named_parameters(remove_duplicate=False))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    case, world = sys.argv[1], dist.get_world_size()
    shape = (2, 2) if world == 4 else (world, 1)
    loop = Loop(case, init_device_mesh("cpu", shape, mesh_dim_names=("dp", "sp")))
    for batch in batches(case):
        loop.backward([batch.chunk(world)[dist.get_rank()]])
        loop.step()
