"""How long `parcheck script` takes: beside torchrun on a small script, or on GPT-2 small."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMALL = """
import torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(torch.randn(96, 64), torch.randint(10, (96,)))
layers = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters())
for x, y in DataLoader(data, 16, sampler=DistributedSampler(data)):  # three steps at world 2
    nn.functional.cross_entropy(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
"""

GPT2 = """
import os, torch, torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

dist.init_process_group("nccl")
gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
with torch.device("cuda", gpu):
    model = GPT2LMHeadModel(GPT2Config())
model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[gpu])
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
torch.manual_seed(dist.get_rank())
for step in range(100):
    tokens = torch.randint(50257, (4, 512)).to(gpu)
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
"""


def fill(folder: Path, files: int) -> None:
    """Make a folder of data, with files of 1 MiB that take no room until they are copied."""
    for number in range(files):
        file = folder / str(number // 1000) / str(number)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        os.truncate(file, 1 << 20)


def seconds(source: str, *launcher: str, show: bool = False, files: int = 0) -> float:
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder, "data"), files)
        Path(folder, "train.py").write_text(source)
        command = [sys.executable, "-m", *launcher, "train.py"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        start = time.monotonic()
        subprocess.run(
            command,
            cwd=folder,
            env=environment,
            check=True,
            stdout=None if show else subprocess.DEVNULL,
        )
        return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpt2", action="store_true", help="at world 4; it needs a GPU")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.gpt2:
        print(f"{seconds(GPT2, 'parcheck', 'script', '--world=4', show=True):.0f} s")
        return
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    rounds = [
        (
            seconds(SMALL, *torchrun, "--nproc-per-node=2"),
            seconds(SMALL, "parcheck", "script", "--world=2", "--device=cpu"),
            seconds(SMALL, "parcheck", "script", "--world=2", "--device=cpu", files=50_000),
        )
        for _ in range(args.rounds)
    ]
    theirs, ours, beside_data = map(statistics.median, zip(*rounds, strict=True))
    print(f"torchrun {theirs:.1f} s, parcheck script {ours:.1f} s: {ours / theirs:.2f} times")
    print(f"beside 50,000 files of data {beside_data:.1f} s: {beside_data / ours:.2f} times that")


if __name__ == "__main__":
    main()
