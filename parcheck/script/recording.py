"""What a run of a script is asked to do, and what it records. A tensor is its key in the store."""

from __future__ import annotations

from msgspec import Struct, field

from parcheck.containment.rules import Admission
from parcheck.launch.messages import Job, Message, Result
from parcheck.layouts import Placement

Key = str
Batch = dict[str, Key]


class StoredPiece(Struct):
    """One rank's part of a weight, buffer or gradient. The key is empty if it is not kept."""

    key: Key
    placement: Placement
    layout: str

    @property
    def full_shape(self) -> list[int]:
        return list(self.placement.full_shape)


class LoadedBatch(Struct):
    """A batch from a DataLoader, or from the function that --batches names."""

    source: str  # which loader or function
    site: str  # where the script asked for it
    number: int  # among the draws at that site
    tensors: Batch
    epoch: int = 0  # which pass over the loader
    length: int | None = None  # of the loader
    batch_size: int | None = None


class Argument(Struct):
    """Data where it enters the model or the loss, or a random draw there."""

    name: str  # the same in every run, as in "model.0" or "cross_entropy.1"
    site: str  # its line and occurrence, by which a run of the same world knows it
    key: Key
    shape: list[int]
    is_drawn: bool  # it is computed from a draw
    is_random: bool  # or from torch's random numbers
    maker: str = ""  # the function that returned it, as module:name

    @property
    def from_draws(self) -> bool:
        """Whether dealing the draws is enough."""
        return self.is_drawn and not self.is_random


class Microbatch(Struct):
    """What came before one backward pass, and led to it or to a later one."""

    loss: float = 0.0
    draws: list[LoadedBatch] = []  # those that no earlier micro-batch used
    arguments: list[Argument] = []


class ScriptStep(Struct):
    """From a forward pass with gradients to the optimizer steps that follow it."""

    microbatches: list[Microbatch] = []
    gradients: dict[str, StoredPiece | None] = {}  # before clipping, of all that was stepped
    clipped: dict[str, StoredPiece | None] = {}
    norms: list[StoredPiece] = []  # what each clip_grad_norm_ returned
    rates: dict[str, float] = {}  # by parameter, or by group for an engine
    in_eval_mode: list[str] = []  # of the dropouts and BatchNorms
    scheduled: int = 0  # how often a scheduler had been stepped
    # The sum of squares and the size of each module's outputs, in the order in which they ended.
    activations: dict[str, tuple[float, int]] = {}
    # The norm of this rank's gradients at the end of backward, and when the optimizer got them.
    rescaling: tuple[float, float] | None = None


class ScriptRecording(Struct):
    steps: list[ScriptStep] = []
    states: list[dict[str, StoredPiece]] = []  # before each step, and after the last
    buffers: list[str] = []
    ties: list[list[str]] = []
    used: list[str] = []  # the weights and buffers of the modules that training calls
    dtype: str = "float64"  # the coarsest that a module computed in
    model_peers: list[int] = []  # the ranks over which this one's layers are split
    ended_epochs: list[tuple[str, int]] = []
    batch_norms: list[str] = []  # those that used this rank's own statistics
    divisors: list[float] = []  # the plain numbers that a loss was divided by
    seen: set[str] = field(default_factory=set)  # facts about the script: see below
    notes: list[str] = []  # what was switched off or stood in for
    refusal: str = ""


# What `Recording.seen` may hold.
ASKED_FOR_GPUS = "asked for GPUs"
ASKED_FOR_LENGTH = "asked for a loader's length"
MADE_GROUP = "made a process group"
SENT = "sent or received"
CHOSE = "made discrete choices"
SCHEDULES_BY_BATCH = "steps its scheduler for each rank's batch, as accelerate does"

NO_STEP = (
    "no optimizer took a step. parcheck follows the steps of a torch.optim.Optimizer or of a "
    "DeepSpeed engine: give the script arguments with which it trains."
)


class DealtDraw(Struct):
    tensors: Batch
    epoch: int
    step: int  # from 0: in which it must be used


class DealtStep(Struct):
    """What one rank is given in place of its own: the pieces of all ranks, and their data."""

    recorded: list[ScriptStep]  # by rank
    state: list[dict[str, StoredPiece]]
    arguments: list[Batch]  # for each micro-batch, by site
    shares: list[list[int]]  # for each micro-batch: how many rows came from each rank


class Plan(Struct):
    """How a run at one rank follows the run on several."""

    steps: list[DealtStep]
    draws: dict[str, list[DealtDraw]]  # by source
    first_draws: dict[str, int]  # by site: the number of the first that training uses
    ended_epochs: list[tuple[str, int]]
    lengths: list[tuple[int, int]]  # a loader's own length, and its length with the dealt batches
    dtype: str
    jitter_seed: int | None = None
    jitter_size: int = 1  # in roundings
    local_batch_norm: bool = False
    reseed: bool = False
    gradients_only: bool = False  # its clipping and updates are of no interest


class RunScript(Job, kw_only=True):
    target: str
    is_module: bool
    arguments: list[str]
    steps: int
    world: int  # of the run under test
    seed: int
    store: str
    most_bytes: int
    admission: Admission
    batches: str = ""
    pretend_gpus: bool = False
    data_only: bool = False  # keep no gradients, and only the first weights
    another_seed: bool = False  # in place of the script's own
    plan: Plan | None = None


class Stepped(Message):
    count: int


class Recorded(Result, kw_only=True):
    recording: ScriptRecording
