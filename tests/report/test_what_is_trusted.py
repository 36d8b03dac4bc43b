"""A pass says what it rests on without having verified it, and stays a pass."""

import sys

from parcheck.report import overview, store

TESTS = """
import copy
from functools import partial
import torch
from parcheck import check, check_training, dist_test

class Logging(torch.nn.Linear):
    def forward(self, x):
        self.last = x.detach().mean()
        return super().forward(x)

@dist_test(world=1)
def test_logs(ctx):
    oracle = Logging(4, 4).to(ctx.device)
    oracle.last = None
    check(copy.deepcopy(oracle), oracle, ctx.randn(4, 4))

@dist_test(world=1)
def test_has_stepped(ctx):
    adam, model = partial(torch.optim.Adam, lr=0.01), torch.nn.Linear(4, 4).to(ctx.device)
    loss = lambda model, x: model(x).square().mean()
    own, batches = adam(model.parameters()), [ctx.randn(4, 4).detach() for _ in range(2)]
    loss(model, batches[1]).backward()
    own.step()
    own.zero_grad()
    oracle = copy.deepcopy(model)
    options = {"optimizer": adam, "parallel_optimizer": lambda _: own}
    check_training(model, oracle, batches, loss=loss, **options)

@dist_test(world=1)
def test_narrow(ctx):
    def narrow(x):
        assert x.dtype == torch.float32
        return x.sin()

    check(torch.sin, narrow, ctx.randn(4, 4))

@dist_test(world=1)
def test_plain(ctx):
    check(torch.sin, torch.sin, ctx.randn(4, 4))
"""


def test_every_report_says_what_was_trusted(pytester):
    pytester.makepyfile(test_it=TESTS)
    run = pytester.run(sys.executable, "-m", "parcheck", "run", "--strict", "--device", "cpu")
    folder = pytester.path / "reports"
    cells = store.load(folder / store.FILE_NAME).cells
    assert [cell.status for cell in cells] == ["pass"] * 4
    assert [len(overview.trusted(cell.comparisons)) for cell in cells] == [1, 1, 1, 0]
    files = [(folder / name).read_text() for name in ("summary.md", "index.html")]
    for report in [run.stdout.str(), *files]:
        for words in (
            "buffer last: it was taken",
            "from earlier steps",
            "oracle itself, in float32",
        ):
            assert words in " ".join(report.split())
