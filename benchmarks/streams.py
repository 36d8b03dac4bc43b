"""What the search for stream races costs on a GPU: a training step with it, over one without.

The model is small, so a step is bound by the host and shows the whole cost.
"""

import subprocess
import sys
import tempfile
import time

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from parcheck import dist_test
from parcheck.watch import recorder

STEPS = 5
ROUNDS = 6


def trainer(mesh):
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, dropout=0) for _ in range(4)]
    model = nn.Sequential(*layers).cuda()
    for module in (*layers, model) if mesh else ():
        fully_shard(module, mesh=mesh)
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(128, 8, 256, device="cuda")

    def step():
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def milliseconds(step, code) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    recorder.begin(code)
    for _ in range(STEPS):
        step()
    torch.cuda.synchronize()
    recorder.end()
    return (time.perf_counter() - start) / STEPS * 1e3


@dist_test(world=[1, 2], timeout=600)
def test_cost(ctx, tmp_path):
    name, step = ("FSDP2", trainer(ctx.mesh)) if ctx.world > 1 else ("one stream", trainer(None))
    settings = {
        "off": (False, [step]),
        "on": (True, [step]),
        "on, and the test has a stream of its own": (True, [step, torch.cuda.Stream()]),
    }
    best = dict.fromkeys(settings, float("inf"))
    for _ in range(ROUNDS):
        for setting, (is_on, code) in settings.items():
            recorder.install(tmp_path, guard_streams=is_on)
            best[setting] = min(best[setting], milliseconds(step, code))
    for setting, took in best.items() if ctx.rank == 0 else ():
        print(
            f"\n{name:11}{took:7.1f} ms a step {took / best['off']:5.2f}x  guard {setting}", end=""
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        options = ["--device", "cuda", "--no-watch", "--out", out, "-s"]
        sys.exit(subprocess.call([sys.executable, "-m", "parcheck", "run", __file__, *options]))
