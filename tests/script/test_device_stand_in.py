from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from parcheck.script.rank.stand_ins.devices import DeviceStandIn
from parcheck.script.recording import ScriptRecording


@pytest.mark.parametrize(
    ("file", "count"),
    [
        ("/opt/torch/venv/site-packages/lightning/cuda.py", 4),
        ("/home/torch/train.py", 4),
        (torch.cuda.__file__, 1),
    ],
    ids=["library", "script", "torch"],
)
def test_all_but_torch_see_a_gpu_for_each_rank_wherever_they_lie(file, count):
    cuda = SimpleNamespace(device_count=lambda: 1)
    DeviceStandIn(1, 4, False, ScriptRecording())._answer(cuda, "device_count", 4)
    assert eval(compile("cuda.device_count()", file, "eval"), {"cuda": cuda}) == count


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.cuda(non_blocking=True, memory_format=torch.channels_last),
        lambda x: x.cuda(1, True, memory_format=torch.channels_last),
        lambda x: x.cuda(device="cuda:1", non_blocking=True, memory_format=torch.channels_last),
    ],
    ids=["no-device", "positional", "named"],
)
def test_a_move_to_the_gpu_keeps_its_options(move):
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            options.update(kwargs)
            return func(*args, **kwargs)

    images, options = torch.ones(2, 3, 4, 4), {}
    with Copies(), DeviceStandIn(0, 2, False, ScriptRecording()):
        moved = move(images)
    assert moved.is_contiguous(memory_format=torch.channels_last)
    assert options["non_blocking"]
