"""The records that the layers pass around. They hold only what JSON can carry."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

Status = Literal["pass", "weak", "fail", "error", "skip", "xfail"]
Verdict = Literal["pass", "weak", "blind", "fail", "ignored", "unjudged"]


class Cause(StrEnum):
    """Why a test or a script did not pass. Users and the reports get these as plain strings."""

    # Wrong numbers.
    ACCUMULATION = "accumulation"
    CLIPPING = "clipping"
    CONSTANT_OFFSET = "constant-offset"
    FROZEN_PARAMETER = "frozen-parameter"
    IDENTICAL_SHARDS = "identical-shards"
    LOCAL_STATISTIC = "local-statistic"
    MISSING_REDUCTION = "missing-reduction"
    MISSING_TENSOR = "missing-tensor"
    NON_FINITE = "non-finite"
    PERMUTED = "permuted"
    PRECISION = "precision"
    REPLICAS_DIFFER = "replicas-differ"
    SCALED = "scaled"
    SOME_RANKS = "some-ranks"
    SOME_ROWS = "some-rows"
    STALE_STATE = "stale-state"
    TIED_WEIGHTS = "tied-weights"
    UNEXPLAINED = "unexplained"
    UNTIED_WEIGHTS = "untied-weights"
    WRONG_BACKWARD = "wrong-backward"
    WRONG_BUFFER = "wrong-buffer"
    WRONG_CHOICE = "wrong-choice"
    WRONG_DRAW = "wrong-draw"
    WRONG_DTYPE = "wrong-dtype"
    WRONG_SHAPE = "wrong-shape"
    WRONG_UPDATE = "wrong-update"

    # A script's start, data, rates and compiler.
    COMPILED = "compiled"
    DIFFERENT_SAMPLES = "different-samples"
    MISSING_SAMPLES = "missing-samples"
    SAME_SAMPLES = "same-samples"
    SCHEDULE = "schedule"
    WRONG_START = "wrong-start"

    # Golden files.
    GOLDEN_DIFFERS = "golden-differs"
    INPUTS_CHANGED = "inputs-changed"
    MISSING_GOLDEN = "missing-golden"

    # What the watcher finds.
    COLLECTIVE_MISMATCH = "collective-mismatch"
    DEADLOCK = "deadlock"
    MISSING_BARRIER = "missing-barrier"
    MISSING_WAIT = "missing-wait"
    STREAM_RACE = "stream-race"
    STRIDED_COLLECTIVE = "strided-collective"

    # No verdict, or too little of one.
    BLIND = "blind"
    CANNOT_TELL = "cannot-tell"
    USAGE = "usage"
    WEAK = "weak"

    # How a rank ended.
    ASSERTION = "assertion"
    CRASH = "crash"
    EXCEPTION = "exception"
    TIMEOUT = "timeout"


class Kind(StrEnum):
    """What a comparison is about."""

    OUTPUT = "output"
    LOSS = "loss"
    GRADIENT = "gradient"
    NORM = "norm"  # of the gradients
    CLIPPED_GRADIENT = "clipped gradient"
    UPDATE = "update"
    WEIGHT = "weight"
    BUFFER = "buffer"
    INPUT = "input"  # a cache among the inputs, after the pass
    COMPUTING = "computing"  # a weight that the model computes with, beside its master
    RESUMED = "resumed"  # a weight or buffer after resume=
    OPTIMIZER_STATE = "optimizer state"
    ACTIVATION = "activation"
    TENSOR = "tensor"  # of assert_close
    REPLICAS = "replicas"  # copies that must be equal
    DISTINCT = "distinct"  # of assert_distinct
    GOLDEN = "golden"
    BACKWARD = "backward"  # the pass as a whole
    STATE = "state"  # the buffers as a whole
    DRAW = "draw"  # the random draws
    SAMPLES = "samples"
    SCHEDULE = "schedule"
    STEPS = "steps"  # their number
    MODE = "mode"  # training or eval
    CALLS = "calls"  # of collectives, as the watcher sees them
    VARIATION = "variation"  # of parcheck explore


@dataclass
class HeatMap:
    """A tensor's error folded to two dimensions. A cell is its worst error over the limit."""

    cells: list[list[float]]
    row_label: str
    column_label: str
    # Shard boundaries, as fractions of the height and of the width.
    row_edges: list[float] = field(default_factory=list)
    column_edges: list[float] = field(default_factory=list)
    shape: list[int] = field(default_factory=list)  # the sizes of the two dimensions shown
    # The ranks that hold each block between the boundaries, by its row and then its column.
    ranks: list[list[list[int]]] = field(default_factory=list)


@dataclass
class Evidence:
    """Where a failed comparison went wrong, and why."""

    explanation: str = ""
    index: list[int] = field(default_factory=list)  # of the worst element, in the full tensor
    rank: int | None = None
    value: float | None = None
    expected: float | None = None
    # Each rank's RMS error over the limit, by rank; None where it holds no piece of its own.
    by_rank: list[float | None] = field(default_factory=list)
    heat_map: HeatMap | None = None
    first_module: str = ""
    line: str = ""  # the file:line that the diagnosis points at
    dump: str = ""  # the safetensors file that --dump wrote


@dataclass
class Comparison:
    """One tensor, judged. Errors and limits are absolute, in the tensor's own units."""

    name: str
    kind: str  # a Kind. Here and in `cause`, stored results may have names that are gone
    verdict: Verdict
    check: int = 0  # which check of the test made it
    step: int | None = None  # of check_training, from 1
    shape: list[int] = field(default_factory=list)
    dtype: str = ""
    layout: str = ""
    error: float = 0.0  # RMS distance from the truth
    noise: float = 0.0  # the oracle's own, in the test's dtype
    limit: float = 0.0  # the RMS error allowed
    used: float = 0.0  # the share of its allowance, by the worst statistic; above 1 fails
    detects: float = 0.0  # the smallest relative error that would fail; 1 or more is blind
    rtol: float = 0.0  # with atol, what torch.testing.assert_close would need to match the limit
    atol: float = 0.0
    tolerance: str = ""  # the user's override, if any
    golden: str = ""  # the file that it was held to, relative to the golden folder
    cause: str = ""
    evidence: Evidence | None = None
    statistic: str = ""  # which used most of its allowance: tensor, row, column or element
    truth: str = ""  # how the truth was computed
    note: str = ""  # why it is weak, blind or unjudged
    expected: bool = False  # it failed, and the test caught the Mismatch


@dataclass
class CallPairing:
    """Which calls of other ranks a collective goes with: those of the same sequence and number."""

    sequence: str  # the same for all calls on one group, or for all sends from one rank to another
    number: int  # in that sequence, from 1
    absent: list[int] = field(default_factory=list)  # the ranks that never made their call
    disputed: bool = False  # the ranks' calls do not agree


@dataclass
class RankState:
    """What one rank was doing when its test failed."""

    rank: int
    ending: str = ""  # "raised ValueError", "killed by SIGSEGV", "waiting", "finished"
    stack: str = ""
    collectives: list[str] = field(default_factory=list)  # its last few, oldest first
    pairings: list[CallPairing | None] = field(
        default_factory=list
    )  # of each of those, where known


@dataclass
class Fault:
    """One fault that an audit injected into one collective of a passing test."""

    kind: str  # dropped, scaled, swapped, zeroed
    collective: str
    line: str  # file:line of the call
    phase: str  # forward or backward
    outcome: Literal["caught", "survived", "harmless"]  # harmless: it changed no value


@dataclass
class Audit:
    faults: list[Fault] = field(default_factory=list)
    possible: int = 0  # how many faults there were to sample from


@dataclass
class TriedVariation:
    spelling: str  # as --only takes it: "48=3"
    words: str  # "lengths of 48 cut to 3"
    outcome: str  # in words
    is_wrong: bool = False


@dataclass
class Exploration:
    """What `parcheck explore` tried on one test, and what it found."""

    finding: str = ""  # "It passes as written, but fails with large values."
    smallest: str = ""  # the spelling of the smallest variation that fails
    tried: list[TriedVariation] = field(default_factory=list)


@dataclass
class Axis:
    """One axis of a script's mesh."""

    name: str
    groups: list[list[int]]  # the ranks that differ along this axis only, each in its order


@dataclass
class Curve:
    """One quantity of a script on both sides, by step. None stands where a side has no value."""

    name: str  # "loss", "gradient norm", "learning rate"
    tested: list[float | None] = field(default_factory=list)
    oracle: list[float | None] = field(default_factory=list)


@dataclass
class Holders:
    """The ranks that hold one weight, and how. The reports fold numbered layers that are alike."""

    name: str  # at one rank, or a pattern such as "layers.*.bias"
    ranks: list[int]  # in a pipeline, those of its stage
    layout: str = "whole"  # in words: "Shard(0) over tp", "3 fused parts, each Shard(0)"
    is_assumed: bool = False  # nothing declares the layout: parcheck inferred it
    # Which shard each of `ranks` has, from 0: copies share a number. Empty if that is not known.
    shards: list[int] = field(default_factory=list)
    stages: list[int] = field(default_factory=list)  # likewise, the pipeline stage that it is in


@dataclass
class Account:
    """What a script's verdict rests on. What matched is in its cell's comparisons."""

    verdict: str = ""  # PASS, WEAK, FAIL or CANNOT TELL
    summary: str = ""  # "it trains the same on 2 ranks as on one for 3 optimizer steps"
    parallelism: str = ""  # "DDP on 2 ranks"; empty if the ranks did not get through their steps
    mesh: list[Axis] = field(default_factory=list)  # the outermost axis first
    device: str = ""  # "gloo on CPU"
    containment: str = ""  # what the script could not touch
    stand_ins: list[str] = field(default_factory=list)  # what was switched off or stood in for
    oracle: str = ""
    data: str = ""  # where it was taken from; empty unless the oracle was given it
    steps: int = 0
    is_inference: bool = False  # a step is a call of the model
    is_dropout_off: bool = False
    has_ended_epoch: bool = False
    has_same_bits: bool = False
    curves: list[Curve] = field(default_factory=list)
    weights: list[Holders] = field(default_factory=list)  # in the model's order


@dataclass
class Cell:
    """One test at one world and dtype: a row of matrix.csv."""

    nodeid: str
    test: str  # the node id without our world, mesh and dtype parameters
    status: Status
    world: int | None = None  # None for an ordinary test or a collection error
    mesh: str = ""  # "dp=2,tp=2"; empty for the default mesh
    dtype: str = ""
    device: str = ""
    backend: str = ""
    seed: int = 0
    run: int = 0  # which of Results.runs made it
    cause: str = ""
    line: str = ""  # the file:line that the diagnosis points at
    seconds: float = 0.0
    message: str = ""  # the failure as printed, or the reason for a skip
    rerun: str = ""
    warnings: list[str] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    ranks: list[RankState] = field(default_factory=list)
    audit: Audit | None = None
    # After `parcheck explore`: what its variations came to, and what the code does not support.
    explored: list[str] = field(default_factory=list)
    exploration: Exploration | None = None
    account: Account | None = None  # of `parcheck script`


@dataclass
class RunInfo:
    """Where and how a run was made."""

    started: str = ""  # ISO 8601, UTC
    seconds: float = 0.0
    state: Literal["running", "finished", "interrupted"] = "running"
    command: str = ""
    machine: str = ""  # "Linux x86_64, 2 cores, 24 GiB"
    placement: str = ""  # "gloo on CPU", "NCCL, ranks share 1 NVIDIA H100"
    versions: dict[str, str] = field(default_factory=dict)
    seed: int = 0
    commit: str = ""


@dataclass
class Results:
    """What results.json holds. Merged results have several runs."""

    runs: list[RunInfo] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
