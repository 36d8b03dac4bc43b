import os
import subprocess
import sys
from pathlib import Path

from parcheck import dist_test


@dist_test
def test_quick(): ...


@dist_test
def test_endless(ctx):
    child = subprocess.Popen(
        [sys.executable, "-S", "-c", "import time; time.sleep(1000)"],
        start_new_session=ctx.rank == 1,
    )
    Path(f"{ctx.rank}.writing").write_text(f"{os.getpid()} {os.getppid()} {child.pid}")
    os.rename(f"{ctx.rank}.writing", f"{ctx.rank}.pids")
    sum(range(10**15))  # holds the GIL
