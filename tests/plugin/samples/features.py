"""Ordinary pytest, inside dist tests. A name says what its outcome must be, unless that is pass."""

import logging
import os
import random
import unittest
import warnings

import numpy
import pytest
import torch
import torch.distributed as dist

from parcheck import UsageError, dist_test
from parcheck.checks import scope
from parcheck.results import Comparison


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def note(request, event):
    with open(request.config.rootpath / "events", "a") as file:
        file.write(f"{event} {os.environ.get('RANK', 'controller')} {os.getpid()}\n")


@pytest.fixture(scope="session")
def for_session(request):
    note(request, "session-up")
    yield dist.get_rank()
    note(request, "session-down")


@pytest.fixture(scope="module")
def for_module(request):
    note(request, "module-up")
    yield
    note(request, "module-down")


def test_ordinary_before(for_module):
    assert not dist.is_initialized()


@dist_test
def test_bare(ctx, for_session, for_module):
    assert (ctx.world, ctx.dtype, for_session) == (2, torch.float32, ctx.rank)
    assert ctx.group() is dist.group.WORLD and ctx.mesh.mesh_dim_names == ("world",)
    assert os.environ["RANK"] == str(ctx.rank)
    assert int(os.environ["LOCAL_RANK"]) == (
        ctx.device.index if ctx.device.type == "cuda" else ctx.rank
    )
    assert os.environ["WORLD_SIZE"] == "2" and len(set(gathered(os.environ["MASTER_PORT"]))) == 1
    assert torch.get_num_threads() <= max(1, os.cpu_count() // 2)


@pytest.mark.dist_test(world=[1, 2], dtype=["bf16", torch.float16])
@pytest.mark.parametrize("function", [lambda x: 2 * x], ids=["double"])
@pytest.mark.parametrize("world, dtype", [("mine", "too")])
def test_parametrized(ctx, function, world, dtype):
    assert (function(2), world, dtype) == (4, "mine", "too")
    assert ctx.randn(2).dtype == ctx.dtype != torch.float32


@dist_test(world=2, dtype="float64")
class TestClass:
    def test_inherits(self, ctx, for_session, for_module):
        assert (ctx.world, ctx.dtype) == (2, torch.float64)

    @dist_test(world=1)
    def test_overrides(self, ctx):
        assert (ctx.world, ctx.dtype) == (1, torch.float64)


@dist_test(world=2)
class TestUnittest(unittest.TestCase):
    def test_runs_on_ranks(self):
        self.assertEqual(gathered(dist.get_rank()), [0, 1])

    def test_fail_on_one_rank(self):
        self.assertEqual(dist.get_rank(), 0)


@dist_test(world=[3, 4], mesh={"dp": -1, "tp": 2})
def test_mesh(ctx):
    assert dist.get_process_group_ranks(ctx.group("dp")) == [ctx.rank % 2, ctx.rank % 2 + 2]
    assert ctx.mesh["tp"].get_local_rank() == ctx.rank % 2
    with pytest.raises(UsageError, match="no axis 'pp': choose from dp, tp"):
        ctx.group("pp")


@dist_test
def test_builtin_fixtures(ctx, tmp_path, monkeypatch, capsys, caplog, record_property, request):
    (tmp_path / str(ctx.rank)).touch()
    dist.barrier()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]
    monkeypatch.setenv("PATCHED", "yes")
    print("caught")
    logging.getLogger("mine").warning("logged")
    assert (capsys.readouterr().out, caplog.messages) == ("caught\n", ["logged"])
    record_property("colour", "green")
    assert request.config.getoption("--flavour") == "mint"


@dist_test
def test_after_builtin_fixtures(tmp_path):
    assert "PATCHED" not in os.environ and not list(tmp_path.iterdir())


@dist_test(world=[1, 2])
def test_values_of_ctx(ctx):
    torch.randn(ctx.rank + 1)
    values = ctx.randn(2, 2)
    assert values.requires_grad and values.is_leaf and values.device == ctx.device
    expected = torch.tensor([[1.11762202, -1.38712490], [-0.42657161, -0.80358726]])
    assert torch.equal(values.detach().cpu(), expected)
    assert ctx.randn((3, 0)).shape == (3, 0) and ctx.randn().shape == ()
    assert len(set(map(str, gathered(ctx.randint(1000, (5,)).tolist())))) == 1


@dist_test
@pytest.mark.parametrize("time", [1, 2])
def test_large_values_of_ctx(ctx, time):
    generator = numpy.random.Generator(numpy.random.PCG64(0))
    for size in (1 << 20, 1 << 20, 3):
        values = ctx.randn(size, requires_grad=False)
        assert numpy.array_equal(values.cpu(), generator.standard_normal(size, dtype="float32"))
        values.zero_()


def draws():
    return torch.rand(1).item(), random.random(), numpy.random.rand()


@dist_test
@pytest.mark.parametrize("time", [1, 2])
def test_rng_same(time):
    expected = torch.rand(1, generator=torch.Generator().manual_seed(0)).item()
    first, second = gathered(draws())
    assert first == second and first[0] == expected


@dist_test(rng="per_rank")
def test_rng_per_rank(ctx):
    assert all(a != b for a, b in zip(*gathered(draws()), strict=True))
    assert len(set(gathered(ctx.randn(1).item()))) == 1


@dist_test
def test_warm(request):
    os.environ["STAIN"] = "yes"
    torch.stain = True


@dist_test(fresh=True)
def test_fresh():
    assert not hasattr(torch, "stain")


@dist_test(world=4, fresh="spawn")
def test_spawn():
    assert len(set(gathered(hash("text")))) == 4  # forks have two hash seeds among them


@dist_test
def test_still_warm():
    assert torch.stain


@dist_test(backend=" CUDA:nccl, cpu:gloo", eager=True)
def test_backend_for_each_device(ctx):
    assert "cpu:gloo" in dist.get_backend()
    for total in (torch.ones(1), torch.ones(1, device=ctx.device)):
        dist.all_reduce(total)
        assert total.item() == 2
    if ctx.device.type == "cuda":
        assert dist.split_group(split_ranks=[[0], [1]]).size() == 1


@dist_test(eager=False)
def test_unconnected_group(ctx):
    assert not hasattr(torch, "stain")
    total = torch.ones(1, device=ctx.device)
    dist.all_reduce(total)
    assert total.item() == 2


@dist_test
def test_fail_to_split_a_lazy_group():
    dist.split_group(split_ranks=[[0], [1]])


@dist_test
def test_inside_a_batch_job():
    assert dist.is_torchelastic_launched() and os.environ["SLURM_JOB_ID"] == "7"
    assert not {"SLURM_NTASKS", "SLURM_PROCID"} & os.environ.keys()


@dist_test
@pytest.mark.flaky(reruns=2)
def test_seed_that_a_plugin_drew(request):
    assert len(set(gathered(request.config.option.shuffle_seed))) == 1


@dist_test
def test_warning():
    warnings.warn("said by both ranks", DeprecationWarning, stacklevel=1)


@dist_test
@pytest.mark.filterwarnings("error")
def test_fail_by_warning():
    warnings.warn("now an error", stacklevel=1)


@dist_test
def test_weak(ctx):
    if ctx.rank == 1:
        scope.current().comparisons.append(Comparison("output", "output", "blind"))
        scope.current().comparisons.append(Comparison("cache", "buffer", "weak", note="no pair"))


@dist_test
def test_unjudged_alone():
    scope.current().comparisons.append(Comparison("cache", "buffer", "unjudged"))


@dist_test
def test_skip_in_body():
    pytest.skip("not today")


@dist_test
@pytest.mark.skipif(True, reason="marked")
def test_skip_by_marker(): ...


@dist_test
@pytest.mark.xfail(strict=True, raises=ValueError)
def test_xfail_on_one_rank(ctx):
    if ctx.rank == 1:
        raise ValueError


@dist_test
@pytest.mark.xfail(raises=ValueError)
def test_fail_unexpectedly_on_one_rank(ctx):
    raise (ValueError, KeyError)[ctx.rank]


@dist_test
@pytest.mark.xfail(strict=True)
def test_fail_by_strict_xpass(): ...


@dist_test
def test_xfail_in_body():
    pytest.xfail("known")


@dist_test
@pytest.mark.xfail(reason="known crash")
def test_xfail_crash():
    os._exit(1)


def test_error_without_marker(ctx): ...


def test_ordinary_after(for_module): ...
