import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file

from parcheck import Flat, Mismatch, Partial, Shard, UsageError, check, dist_test, golden
from parcheck.checks import scope
from parcheck.goldens import file as golden_file
from parcheck.kernels import all_reduce

pytestmark = pytest.mark.filterwarnings("ignore::parcheck.HiddenBugWarning")
FORMAT_1 = Path(__file__).with_name("format-1.safetensors")
ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}
PARCHECK = (sys.executable, "-m", "parcheck")


@pytest.fixture
def run(tmp_path):
    """Enters the scope of a new run that keeps its goldens in tmp_path."""
    count = iter(range(100))

    def entered(update=False, **changes):
        run_dir = tmp_path / f"run{next(count)}"
        run_dir.mkdir(exist_ok=True)
        where = {"golden_dir": tmp_path / "golden", "run_dir": run_dir, "comparisons": []}
        return scope.entered(replace(scope.current(), update_golden=update, **where, **changes))

    return entered


def failed(function, *args, **options):
    with pytest.raises(Mismatch) as caught:
        function(*args, **options)
    return caught.value


def snapshot(folder):
    dist.barrier()
    found = {
        path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.glob("golden/*")
    }
    dist.barrier()
    return found


@dist_test(world=3, dtype=["float32", "bfloat16"])
def test_a_change_to_kernel_and_oracle_alike_is_caught(ctx, run, tmp_path):
    x = ctx.randn(6, 20)

    def changed(x):
        return 1.05 * x.sin()

    with run():
        error = failed(check, torch.sin, torch.sin, (x,), golden="sine", **ROWS)
    assert error.cause == "missing-golden" and "--update-golden" in str(error)
    with run(update=True):
        failed(check, changed, torch.sin, (x,), golden="sine", **ROWS)
        assert not snapshot(tmp_path)
        check(torch.sin, torch.sin, (x,), golden="sine", **ROWS)
    made = snapshot(tmp_path)
    with run(update=True):
        check(torch.sin, torch.sin, (x,), golden="sine", **ROWS)
    assert len(made) == 1 and snapshot(tmp_path) == made
    with run(seed=5):
        check(torch.sin, torch.sin, (x,), golden="sine")
        check(
            lambda x: all_reduce(x).sin(), torch.sin, (x,), golden="sine", input_layouts=Partial()
        )
        assert failed(check, changed, changed, (x,), golden="sine").cause == "golden-differs"
        error = failed(check, torch.sin, torch.sin, (x.flip(0),), golden="sine")
        assert error.cause == "inputs-changed" and "input 0" in str(error)
    with run(update=True):
        check(changed, changed, (x,), golden="sine")
    assert snapshot(tmp_path) != made


@dist_test(world=3, dtype=["float32", "bfloat16"])
def test_one_tensor_under_any_layout(ctx, run, tmp_path):
    full = ctx.randn(7, 2).detach()
    rows = full.chunk(3)[ctx.rank]
    with run(update=True):
        assert failed(golden, "rows", full + ctx.rank).cause == "replicas-differ"
        assert failed(golden, "rows", full * torch.nan).cause == "non-finite"
        assert not snapshot(tmp_path)
        golden("rows", rows, Shard(0))
        assert "settled" in str(failed(golden, "rows", 2 * full))
    with run():
        golden("rows", full)
        flat = torch.cat([full.flatten(), full.new_zeros(1)]).chunk(3)[ctx.rank]
        golden("rows", flat, Flat(), shape=full.shape)
        assert failed(golden, "rows", 1.05 * rows, Shard(0)).cause == "golden-differs"
        assert failed(golden, "rows", full[:3]).cause == "golden-differs"


@pytest.mark.parametrize(
    "name", ["../up", "/etc/x", "a/../../b", "a\\b", "", "a//b", "x" * 300, "link/x"]
)
def test_a_name_cannot_leave_the_folder(tmp_path, name):
    (tmp_path / "golden").mkdir()
    (tmp_path / "golden/link").symlink_to(tmp_path)
    with pytest.raises(UsageError, match="name"):
        golden_file.path_for(tmp_path / "golden", name, ["float32"])


def test_format_1_opens_whole():
    stored = golden_file.read(FORMAT_1)
    assert stored.tensors["output"].tolist() == [[1.5, -2.0], [0.25, 8.0]]
    assert stored.provenance == golden_file.Provenance(
        "t.py::test", "float32", 3, "2.13.0", "cpu", True
    )
    assert stored.noise == {"output": 1e-7} and stored.given == {
        "input 0": [[2], 1e-6, [1, 2, 3, 4]]
    }


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[:-3], "truncated"),
        (lambda data: data[:40], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data[:-1] + b"\x00", "checksum"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"9"'), "version 9, newer"),
        (
            lambda data: b"version https://git-lfs.github.com/spec/v1\r\noid sha256:0\r\n",
            "git lfs pull",
        ),
        (lambda data: b"PK\x03\x04" + bytes(100), "not a safetensors file"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, spoil, words):
    path = tmp_path / "bad.safetensors"
    path.write_bytes(spoil(FORMAT_1.read_bytes()))
    with pytest.raises(UsageError, match=f"bad.safetensors .*{words}"):
        golden_file.read(path)


def test_deeply_nested_metadata_is_named_as_damage(tmp_path):
    with safe_open(FORMAT_1, "pt") as stored:
        notes, tensors = stored.metadata(), {"output": stored.get_tensor("output")}
    save_file(tensors, tmp_path / "deep.safetensors", notes | {"given": "[" * 100_000})
    with pytest.raises(UsageError, match="maximum recursion"):
        golden_file.read(tmp_path / "deep.safetensors")


def test_an_interrupted_write_loses_nothing(tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    path = Path(shutil.copy(FORMAT_1, tmp_path))
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        golden_file.write(path, replace(golden_file.read(path), tensors={}))
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == FORMAT_1.read_bytes()


def test_update_in_parallel_then_list_and_prune(pytester):
    source = """
        import pytest
        from parcheck import Shard, dist_test, golden

        @dist_test(world=[1, 2])
        @pytest.mark.parametrize("name", ["kept", "OLD"])
        def test_rows(ctx, name):
            golden(name.lower(), ctx.randn(4, 3).chunk(ctx.world)[ctx.rank], Shard(0))

        @dist_test(world=1)
        def test_sometimes(ctx):
            SKIP
            golden("skipped", ctx.randn(2))

        @pytest.mark.xfail
        @dist_test(world=2)
        def test_fails_later_on_one_rank(ctx):
            golden("failed", ctx.randn(2))
            assert ctx.rank == 0
    """
    pytester.makepyfile(test_it=source.replace("SKIP", ""))
    assert pytester.run(*PARCHECK, "run", "-n", "2", "--update-golden").ret == 0
    assert not list(pytester.path.glob("golden/failed*"))
    source = source.partition("@pytest.mark.xfail")[0]
    save_file({"x": torch.ones(1)}, pytester.path / "golden/foreign.safetensors")
    later = source.replace("SKIP", "pytest.skip()").replace(', "OLD"', "")
    pytester.makepyfile(test_it=later.replace("test_rows", "test_renamed"))
    listing = pytester.run(*PARCHECK, "golden", "list").stdout.str()
    assert "4 files" in listing and "1 unused" in listing
    pruned = pytester.run(*PARCHECK, "golden", "prune").stdout.str()
    assert "removed old.float32" in pruned and "not a golden that parcheck wrote" in pruned
    left = {path.name.split(".")[0] for path in (pytester.path / "golden").iterdir()}
    assert left == {"kept", "skipped", "foreign"}
