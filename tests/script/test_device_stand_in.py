from types import SimpleNamespace

import pytest
import torch

from parcheck.script.rank.devices import DeviceStandIn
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
