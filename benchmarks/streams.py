"""What the search for stream races costs on a GPU: a step with it, over one without.

The work is small, so a step is bound by the host and shows the whole cost.
"""

import subprocess
import sys
import tempfile
import time

import pytest
import torch
import triton
import triton.language as tl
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


@triton.jit
def twice(x, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < count), at < count)


def launcher():
    x, out = torch.ones(2, 1 << 16, device="cuda")
    return lambda: [twice[(64,)](x, out, len(x), 1024) for _ in range(100)]


def compiled_trainer():
    layers = [layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.GELU())]
    model, x = torch.compile(nn.Sequential(*layers).cuda()), torch.randn(128, 256, device="cuda")
    return lambda: model(x).sum().backward()


STEPS_OF = {
    "one stream": lambda ctx: trainer(None),
    "FSDP2": lambda ctx: trainer(ctx.mesh),
    "Triton x100": lambda ctx: launcher(),
    "compiled": lambda ctx: compiled_trainer(),
}


def milliseconds(step, code) -> float:
    recorder.begin(code)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    recorder.end()
    return seconds / STEPS * 1e3


@dist_test(world=[1, 2], timeout=600)
@pytest.mark.parametrize("name", STEPS_OF)
def test_cost(ctx, tmp_path, name):
    if (name == "FSDP2") != (ctx.world > 1):
        pytest.skip("only FSDP2 takes two ranks")
    step = STEPS_OF[name](ctx)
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
            f"\n{name:12}{took:7.2f} ms a step {took / best['off']:5.2f}x  guard {setting}", end=""
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        options = ["--device", "cuda", "--no-watch", "--out", out, "-s"]
        sys.exit(subprocess.call([sys.executable, "-m", "parcheck", "run", __file__, *options]))
