"""Runs the recipe of docs/guides/changes.md on 16 commits, of which one changes training."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMITS, FAULTY, UNTOLD = 16, 11, 8
TRAIN = """
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters())
for x, y in zip(torch.randn(8, 64, 16), torch.randint(4, (8, 64))):
    losses = nn.functional.cross_entropy(model(x), y, reduction="none")
    loss = sum(part.sum() / {count} for part in losses.tensor_split({parts}))
    (loss * {parts} / {parts}).backward()
    {step}
    optimizer.zero_grad()
"""


def main() -> None:
    guide = (Path(__file__).parents[1] / "docs/guides/changes.md").read_text()
    (recipe,) = re.findall(r"```sh\n(git bisect start.*?)```", guide, re.DOTALL)
    with tempfile.TemporaryDirectory() as folder:

        def git(*words: str) -> None:
            identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
            subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True)

        git("init")
        for number in range(COMMITS + 1):
            source = TRAIN.format(
                parts=1 + 2 * number,
                count=63 if number >= FAULTY else 64,
                step="pass" if number == UNTOLD else "optimizer.step()",
            )
            Path(folder, "train.py").write_text(source)
            git("add", "train.py")
            git("commit", "-m", f"number {number}")
        git("tag", "v1.0", f"HEAD~{COMMITS}")
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        recipe, start = recipe.replace("/tmp/bisect", "reports"), time.monotonic()
        printed = subprocess.check_output(
            recipe, shell=True, cwd=folder, env=os.environ | {"PATH": path}, text=True
        )
    verdicts = re.findall(r"^(?:PASS|WEAK|FAIL|CANNOT TELL)", printed, re.MULTILINE)
    (found,) = re.findall(r"is the first '?bad'? commit.*?number (\d+)", printed, re.DOTALL)
    print(f"commit {found} was found, and {FAULTY} is the faulty one")
    print(f"{time.monotonic() - start:.0f} s for {len(verdicts)} commits: {', '.join(verdicts)}")


if __name__ == "__main__":
    main()
