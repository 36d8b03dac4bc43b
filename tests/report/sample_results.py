"""Made-up results for the reports' tests."""

import math

from parcheck.results import (
    Account,
    Audit,
    Axis,
    CallPairing,
    Cell,
    Comparison,
    Curve,
    Evidence,
    Fault,
    HeatMap,
    Holders,
    RankState,
    Results,
    RunInfo,
)

DTYPES = ("float32", "float16", "bfloat16")
HOSTILE = "=cmd|'</script><img src=x onerror=alert(1)>[bold]`*_\"&amp;<!--"


def run_info(**changes):
    fields = {
        "started": "2026-01-05T10:00:00+00:00",
        "seconds": 41.5,
        "state": "finished",
        "command": "parcheck run suites --world 2,4",
        "machine": "Linux x86_64, 2 cores, 24 GiB",
        "placement": "gloo on CPU",
        "versions": {"parcheck": "0.1.0", "torch": "2.13.0"},
        "commit": "0123abc",
    }
    return RunInfo(**fields | changes)


def comparison(name="output", used=0.25, **changes):
    fields = {
        "kind": name.split()[0],
        "verdict": "pass" if used <= 1 else "fail",
        "shape": [4, 8],
        "dtype": "float32",
        "layout": "Shard(0)",
        "error": used * 4e-7,
        "noise": 1e-7,
        "limit": 4e-7,
        "detects": 2e-6,
        "rtol": 1e-6,
        "atol": 3e-6,
    }
    return Comparison(name=name, used=used, **fields | changes)


def cell(name="test_mlp", status="pass", world=2, dtype="float32", file="test_tp.py", **changes):
    function, _, parameters = name.removesuffix("]").partition("[")
    ids = "-".join(filter(None, [f"world{world}", dtype, parameters]))
    fields = {
        "nodeid": f"{file}::{function}[{ids}]",
        "device": "cpu",
        "backend": "gloo",
        "seconds": 0.25,
        "comparisons": [comparison()],
    }
    return Cell(test=f"{file}::{name}", status=status, world=world, dtype=dtype, **fields | changes)


def mismatch(name="test_norm", **changes):
    evidence = Evidence(
        explanation="each rank holds a partial sum",
        index=[3, 1],
        rank=1,
        value=0.0113,
        expected=0.0431,
        by_rank=[0.2, 53.0],
        heat_map=HeatMap(
            [[0.1, 0.3, 0.2], [0.2, 0.0, 0.4], [9.0, 2.0, math.inf], [30.0, 53.0, math.nan]],
            "dim 0",
            "dim 1",
            row_edges=[0.5],
            shape=[4, 3],
            ranks=[[[0]], [[1]]],
        ),
        first_module="blocks.0.norm",
        dump="reports/dumps/norm.safetensors",
    )
    wrong = comparison(
        "gradient of norm.weight", 53.0, cause="missing-reduction", evidence=evidence
    )
    fields = {
        "cause": "missing-reduction",
        "message": "Mismatch: the gradient of norm.weight is wrong   [world 2, float32, seed 0]",
        "rerun": f"pytest 'test_tp.py::{name}[world2-float32]'",
        "comparisons": [comparison(tolerance="8x the noise"), wrong],
    }
    return cell(name, "fail", **fields | changes)


def hang():
    ranks = [
        RankState(0, "waiting", "File a.py, line 7, in step", ["broadcast a.py:3", "recv a.py:7"]),
        RankState(1, "finished", "File a.py, line 9, in done", ["broadcast a.py:3"]),
    ]
    ranks[0].pairings = [CallPairing("world", 1), CallPairing("from 1 to 0", 1, absent=[1])]
    ranks[1].pairings = [CallPairing("world", 1)]
    message = "rank 0 waits for rank 1, which has finished"
    return cell("test_pipe", "fail", cause="deadlock", message=message, ranks=ranks, comparisons=[])


def training(world):
    steps = [
        comparison(name, 0.1 * step, step=step)
        for step in (1, 2, 3)
        for name in ("loss", "gradient of w", "update of w")
    ]
    return cell("test_training", world=world, comparisons=steps)


def audited():
    faults = [
        Fault("dropped", "all_reduce", "ring.py:40", "forward", "caught"),
        Fault("zeroed", "send", "ring.py:88", "backward", "survived"),
        Fault("swapped", "all_reduce", "ring.py:40", "forward", "harmless"),
    ]
    return cell("test_loose", audit=Audit(faults, possible=12))


def everything():
    """One of each thing that a report can show."""
    blind = comparison("update of bias", 0.1, verdict="blind", detects=math.inf)
    cells = [
        *(
            cell(world=world, dtype=dtype, comparisons=[comparison(used=world / 10)])
            for world in (2, 4)
            for dtype in DTYPES
        ),
        mismatch(),
        hang(),
        training(2),
        training(4),
        audited(),
        cell("test_bias", "weak", comparisons=[blind], warnings=["the bias is all zeros"]),
        cell("test_flash", "skip", file="test_gpu.py", message="needs a GPU", comparisons=[]),
        cell("test_known", "xfail", file="test_gpu.py", message="a known fault", comparisons=[]),
        Cell("test_plain.py::test_shapes", "test_plain.py::test_shapes", "pass"),
        Cell(
            "test_bad.py", "test_bad.py", "error", cause="exception", message="E   ImportError: x"
        ),
    ]
    return Results([run_info()], cells)


def doubtful():
    """A pass with each kind of doubt, and with the tensors that only some checks have."""
    comparisons = [
        comparison("weight weight", 0.0, truth="float64"),
        comparison("buffer running_mean", 0.75, error=1.1e-4, limit=3.2e-4, statistic="row"),
        comparison(
            "input 0 afterwards", verdict="weak", note="it cannot be paired", truth="float32"
        ),
        Comparison("loss", "loss", "unjudged", step=2, note="the step was skipped"),
    ]
    return cell("test_state", "weak", comparisons=comparisons)


def merged():
    """Three runs: two shards by world that pass, and one on a GPU that fails."""
    runs = [run_info(), run_info(command="parcheck run --world 4"), run_info(placement="NCCL")]
    race = mismatch("test_mlp", device="cuda", run=2, cause="stream-race", line="model.py:12")
    race.comparisons[1].cause = "stream-race"
    return Results(runs, [cell(), cell(world=4, run=1), cell("test_once", run=1), race])


def script(status="pass", world=2, name="train.py --lr 3e-4", **changes):
    """A script that has got through three steps under DDP."""
    own = Account(
        verdict={"error": "CANNOT TELL"}.get(status, status.upper()),
        summary=f"it trains the same on {world} ranks as on one" if status == "pass" else "",
        parallelism=f"DDP on {world} ranks",
        mesh=[Axis("world", [list(range(world))])],
        device="gloo on CPU",
        stand_ins=["torch.compile was switched off."],
        oracle="the script at one rank, on the ranks' weights and data",
        data="from the DataLoader's samples: 16 samples a step",
        steps=3,
        curves=[
            Curve("loss", [2.5, 2.25, 2.0], [2.5, 2.2500004, 2.0]),
            Curve("gradient norm", [0.8, 0.6, 0.4], [0.4, 0.3, 0.2]),
            Curve("learning rate", [3e-4] * 3, [3e-4] * 3),
        ],
        weights=[Holders(f"0.{name}", list(range(world))) for name in ("weight", "bias")],
    )
    noted = [("weight 0.weight", "weight"), ("samples", "samples")]
    fields = {
        "account": own,
        "dtype": "float32",
        "device": "cpu",
        "warnings": list(own.stand_ins),
        "comparisons": [Comparison(*each, "pass") for each in noted] + training(2).comparisons,
    }
    return Cell(f"{name}[world{world}]", name, status, world, **fields | changes)


def pipelined(pp, tp, layers=40, turns=1):
    """A transformer in `pp * turns` stages, whose ranks take turns, each split over `tp` ranks."""
    cell, stages = script(world=pp * tp), pp * turns
    groups = [list(range(start, start + tp)) for start in range(0, pp * tp, tp)]

    def held(name, in_stages, layout="whole"):
        ranks = [rank for stage in in_stages for rank in groups[stage % pp]]
        layout = layout if tp > 1 else "whole"
        shards = [0 if layout == "whole" else rank % tp for rank in ranks]
        numbers = [stage for stage in in_stages for _ in range(tp)] if pp > 1 else []
        return Holders(name, ranks, layout, "fused" in layout, shards, numbers)

    parts = {
        "attention.norm.weight": "whole",
        "attention.qkv.weight": "3 fused parts, each Shard(0)",
        "attention.out.weight": "Shard(1) over tp",
        "mlp.norm.weight": "whole",
        "mlp.gate.weight": "Shard(0) over tp",
        "mlp.up.weight": "Shard(0) over tp",
        "mlp.down.weight": "Shard(1) over tp",
    }
    cell.account.parallelism = f"a pipeline with tensor parallelism on {pp * tp} ranks"
    across = [list(each) for each in zip(*groups, strict=True)]
    cell.account.mesh = [a for a in (Axis("pp", across), Axis("tp", groups)) if a.groups[0][1:]]
    cell.account.weights = [
        held("embedding.weight", sorted({0, stages - 1}), "Shard(0) over tp"),
        *(
            held(f"layers.{layer}.{name}", [layer * stages // layers], layout)
            for layer in range(layers)
            for name, layout in parts.items()
        ),
        held("norm.weight", [stages - 1]),
    ]
    return cell


def hostile_script():
    own = Account(*[HOSTILE] * 3, [Axis(HOSTILE, [[0, 1]])] * 2, HOSTILE, HOSTILE, [HOSTILE])
    own.oracle = own.data = HOSTILE
    own.curves, own.weights = [Curve(HOSTILE, [1.0], [2.0])], [Holders(HOSTILE, [0], HOSTILE)]
    return script("fail", name=HOSTILE, message=HOSTILE, account=own)


def hostile():
    """The same text, which no format may obey, in every field that a user controls."""
    failed = mismatch(f"test_x[{HOSTILE}]", file=HOSTILE, cause=HOSTILE, mesh=HOSTILE)
    failed.message = failed.rerun = failed.line = HOSTILE
    failed.warnings = [HOSTILE]
    failed.ranks = [RankState(0, HOSTILE, HOSTILE, [HOSTILE])]
    failed.audit = Audit([Fault(HOSTILE, HOSTILE, HOSTILE, HOSTILE, "survived")], 1)
    wrong = failed.comparisons[1]
    wrong.name = wrong.layout = wrong.tolerance = wrong.cause = wrong.kind = HOSTILE
    wrong.note = wrong.truth = wrong.statistic = HOSTILE
    evidence = wrong.evidence
    evidence.explanation = evidence.first_module = evidence.dump = evidence.line = HOSTILE
    evidence.heat_map.row_label = HOSTILE
    info = run_info(command=HOSTILE, machine=HOSTILE, commit=HOSTILE, versions={HOSTILE: HOSTILE})
    return Results([info], [failed])
