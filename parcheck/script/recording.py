"""What a run of a script is asked to do, and what it records. A tensor is its key in the store."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import StrEnum, auto
from typing import Any

from msgspec import Struct, field

from parcheck.containment.rules import Admission
from parcheck.core.activations import Flow
from parcheck.core.pairing import Holding
from parcheck.engines.optimizers import GroupSettings
from parcheck.errors import Reason
from parcheck.launch.messages import Job, Message, Result
from parcheck.layouts import Placement
from parcheck.script.mesh import MeshAxis
from parcheck.script.sides.commit import Checkout

Key = str
Batch = dict[str, Key]

NO_STEP = "no weight was updated. Give the script arguments with which it trains."
MASK = "mask"  # the name of a dropout's, among the arguments
DRAWN = ("random", MASK)  # the arguments that are drawn within the model
LABEL = "label"  # begins the name of data that is older than a call of the model, and used after it
INPUT = " input"
BARE = "outside any module"  # ends the name of a tensor that only an optimizer holds


class StoredShard(Struct):
    """One rank's shard of a weight, buffer or gradient. The key is empty if it is not kept."""

    key: Key
    placement: Placement
    layout: str

    @property
    def full_shape(self) -> list[int]:
        return list(self.placement.full_shape)


State = dict[str, StoredShard]


def are_apart(name: str, by_rank: Iterable[Mapping[str, StoredShard | None]]) -> bool:
    """Whether ranks that hold the same part of a tensor have other values for it."""
    held = {(shard.placement, shard.key) for own in by_rank if (shard := own.get(name))}
    return len(held) > len({placement for placement, _ in held})


class LoadedBatch(Struct):
    """A batch from a DataLoader, or from the function that --batches names."""

    source: str  # which loader or function
    site: str  # where the script asked for it
    number: int  # among the batches at that site
    tensors: Batch
    epoch: int = 0  # which pass over the loader
    length: int | None = None  # of the loader
    batch_size: int | None = None
    samples: Key = ""  # before they were collated, if they are plain data
    is_remade: bool = False  # the collator was seen to make this batch of those alone


class Field(Struct):
    """One field of a few of a dataset's samples."""

    fingerprint: int
    identifies: bool  # other data would not have these values by design, as it has an index


class CollatedField(Struct):
    """One tensor of the batch that a collator makes of those samples, from a fixed seed."""

    key: Key
    identifies: bool  # the samples, as a `Field` may
    is_drawn: bool  # another seed gives other values
    is_mixed: bool  # a sample's values depend on the other samples
    is_index: bool  # into the batch, as rows' numbers and offsets are


class Epoch(Struct):
    """What one rank reads in a loader's first pass."""

    samples: Key  # their indices, or their hashes if it is a stream
    batches: int
    is_whole: bool  # its end was reached
    spare: int = 0  # how many samples a last batch may drop
    size: int | None = None  # of the dataset
    contents: Key = ""  # the hashes of the first that it reads, if it has indices
    fields: dict[str, Field | None] = {}  # None if reading it again gives other values
    collated: dict[str, CollatedField] | None = {}  # None if its own collator cannot be tried

    @property
    def fingerprints(self) -> tuple[int, ...]:
        return tuple(each.fingerprint for each in self.fields.values() if each)

    def agreeing(self, other: Epoch) -> list[str]:
        return [name for name in self._shared(other) if self.fields[name] == other.fields[name]]

    def differing(self, other: Epoch) -> list[str]:
        return [name for name in self._shared(other) if self.fields[name] != other.fields[name]]

    def _shared(self, other: Epoch) -> list[str]:
        names = self.fields if self.size == other.size else ()
        return [name for name in names if self.fields[name] and other.fields.get(name)]


class Argument(Struct):
    """Data where it enters the model or the loss, or a random draw there."""

    name: str  # the same in every run, as in "model.0" or "cross_entropy.1"
    site: str  # its line and occurrence, by which a run of the same world knows it
    key: Key
    shape: list[int]
    is_loaded: bool  # it is computed from a loaded batch
    is_random: bool  # or from torch's random numbers
    maker: str = ""  # the function that returned it, as module:name
    early: int = 0  # how many other backward passes came between its entry and its own
    masked: str = ""  # of a mask: the hash of the values that it is for
    replaced: Key = ""  # in inference, what one rank had in the place of a given one
    is_mixed: bool = False  # it is computed with a statistic over this rank's samples

    @property
    def from_loader(self) -> bool:
        """Whether replacing the loaded batches is enough to replace it."""
        return self.is_loaded and not self.is_random


class Microbatch(Struct):
    """The data that one backward pass is the first to need, or that of one call in inference."""

    model: str = ""  # the name of the top module that it went through
    batches: list[LoadedBatch] = []  # those that no earlier micro-batch used
    arguments: list[Argument] = []
    generator: str = ""  # a hash of the state of torch's, at the backward pass


class RecordedStep(Struct):
    """One step on one rank: from a forward pass with gradients to the optimizer steps after it."""

    microbatches: list[Microbatch] = []
    loss: float = 0.0  # of all its backward passes together
    outputs: dict[str, StoredShard] = {}  # in inference, where a step is one call of a model
    gradients: dict[str, StoredShard | None] = {}  # before clipping, of all that was stepped
    clipped: dict[str, StoredShard | None] = {}
    norms: list[StoredShard] = []  # what each clip returned
    rates: dict[str, float] = {}  # by parameter, or by group where an engine steps copies
    settings: dict[str, GroupSettings] = {}  # by parameter
    in_eval_mode: list[str] = []  # of the dropouts and BatchNorms
    scheduled: int = 0  # how often a scheduler had been stepped
    # The sum of the magnitudes of each module's outputs, and their number, in the order in which
    # they ended. The inputs of a module with weights are listed too, under its name and INPUT.
    magnitudes: dict[str, tuple[float, int]] = {}
    # The norm of this rank's gradients at the end of backward, and when the optimizer got them.
    norm_after_backward: float = 0.0
    norm_at_step: float | None = None
    # Where the optimizers step slices or copies: the sum of their gradients' squares, and how many.
    held_squares: float = 0.0
    held_count: int = 0

    @property
    def fed(self) -> list[Microbatch]:
        """The backward passes that bring data. Others only go on with one, as a stage's does."""
        return [each for each in self.microbatches if each.arguments] or self.microbatches

    @property
    def batches(self) -> list[LoadedBatch]:
        return [batch for microbatch in self.microbatches for batch in microbatch.batches]


class StoredTrace(Struct):
    """One micro-batch's activations and their gradients, in the order of `flow.forward`."""

    flow: Flow
    values: list[Key]
    gradients: list[Key]


class Habit(StrEnum):
    """Something that a script was seen to do."""

    ASKS_FOR_GPUS = auto()
    ASKS_FOR_LENGTH = auto()  # of a loader
    NAMES_WRAPPER = auto()  # such as DDP, in its source
    MAKES_GROUP = auto()
    HASHES = auto()  # may depend on the order of a set, which differs between processes
    SPAWNS = auto()  # its own ranks
    TRAINS = auto()  # it has made an optimizer, or taken a backward pass
    RELAYS = auto()  # calls backward on activations, as a pipeline's stage does
    REDUCES_LATE = auto()  # within its optimizer's step or, in inference, after a call
    STEPS_UNSEEN = auto()  # by hand or on slices: the gradients are recorded as backward made them
    STEPS_BESIDE = auto()  # changes weights that have gradients, and that its optimizers lack
    DROPS_UNSEEN = auto()  # has dropout whose masks cannot be handed over
    REDRAWS = auto()  # masks in backward that no forward pass has had
    HAS_SHORT_EPOCHS = auto()  # its loaders have been given other lengths
    REPEATS_SHUFFLE = auto()  # in the next epoch
    RESHUFFLES = auto()
    CHOOSES = auto()  # in a ReLU, a top-k or the like
    SCHEDULES_BY_BATCH = auto()  # steps its scheduler for each rank's batch, by design


class Course(Struct):
    """The learning rate after the steps that were taken."""

    rates: dict[int, float] = {}  # by how many steps ahead
    strides: list[float] = []  # by which the counters behind it were taken to rise in each step
    has_ended: bool = False  # with the last of `rates`, which is then not just as far as was looked


class DeclaredStep(Struct):
    """One step of a layout from --layouts: the name of its class, and its fields."""

    kind: str
    fields: dict[str, Any]


class ScriptRecording(Struct):
    """All that one rank recorded in one run."""

    steps: list[RecordedStep] = []
    states: list[State] = []  # before each step, and after the last
    holdings: dict[str, Holding] = {}  # the parameters, at the start
    buffers: list[str] = []
    used: list[str] = []  # the weights and buffers of the modules that training calls
    dtype: str = "float64"  # the coarsest that a module computed in
    inner_dtypes: set[str] = field(default_factory=set)  # those of 16 bits, within a module's call
    axes: list[MeshAxis] = []  # of the meshes and groups that it made
    model_peers: list[int] = []  # the ranks with which this one makes up one copy of the model
    neighbours: set[int] = field(default_factory=set)  # that it sends to or hears between calls
    links: set[tuple[str, int]] = field(default_factory=set)  # and those within a forward pass
    models: dict[str, float] = {}  # the top modules that ran, and when each first had a result
    layouts: dict[str, list[DeclaredStep]] = {}  # by glob
    ended_epochs: list[tuple[str, int]] = []
    batch_norms: list[str] = []  # those that used this rank's own statistics
    divisors: list[float] = []  # the plain numbers that a loss was divided by
    dropout_rates: set[float] = field(default_factory=set)
    epochs: dict[str, Epoch] = {}  # by source, in the order in which training first read them
    course: Course = field(default_factory=Course)
    damping: float = 1.0  # the factor that every loss was given
    metrics: list[float] = []  # that schedules were given to follow
    compiles: bool = False  # it has called what torch.compile made, which was left on
    has_ended_epoch: bool = False  # of training, by itself or early
    has_stepped_on: bool = False  # it has taken a whole step of an epoch after the cut
    parallelism: list[str] = []  # as the engines name it
    traces: list[StoredTrace] = []
    habits: set[Habit] = field(default_factory=set)
    notes: list[str] = []  # what was switched off or stood in for
    refusal: tuple[Reason, str] | None = None

    @property
    def microbatches(self) -> list[Microbatch]:
        return [microbatch for step in self.steps for microbatch in step.fed]

    @property
    def infers(self) -> bool:
        return any(step.outputs for step in self.steps)

    def trained(self) -> list[str]:
        """Name the parameters that were stepped with a gradient."""
        stepped = (each for step in self.steps for each in step.gradients.items())
        return list(dict.fromkeys(name for name, shard in stepped if shard))

    def called(self) -> set[str]:
        """Name the trained weights, and those of the modules that ran. An average is neither."""
        modules = {module for step in self.steps for module in step.magnitudes}
        return {*self.trained(), *(n for n in self.used if n.rpartition(".")[0] in modules)}

    def note(self, words: str) -> None:
        if words not in self.notes:
            self.notes.append(words)


class PlannedBatch(Struct):
    tensors: Batch
    epoch: int
    step: int  # from 0: in which it must be used
    samples: Key = ""  # for one rank's own collator, in place of the tensors


class PlannedStep(Struct):
    """What one rank is given in place of its own: the shards of all ranks, and their data."""

    recorded: list[RecordedStep]  # by rank
    state: list[State]
    arguments: list[Batch]  # for each micro-batch, by site
    shares: list[list[int]]  # for each micro-batch: how many rows came from each rank
    number: int = 0  # among the ranks' steps, from 0


class Plan(Struct):
    """How a run at one rank follows the run on several."""

    steps: list[PlannedStep]
    dtype: str
    batches: dict[str, list[PlannedBatch]] = {}  # by source
    first_batches: dict[str, int] = {}  # by site: the number of the first that training uses
    ended_epochs: list[tuple[str, int]] = []
    lengths: list[tuple[int, int]] = []  # a loader's own length, and that with the ranks' batches
    jitter_seed: int | None = None
    jitter_size: int = 1  # in roundings
    local_batch_norm: bool = False
    reseed: bool = False
    gradients_only: bool = False  # its clipping and updates are of no interest
    cut_after: int = 0  # so many steps, the ranks' epoch was cut, and the last step alone counts
    steps_unseen: bool = False  # as the ranks do, so it is given their gradients within backward
    damping: float = 1.0  # as on the ranks


class RunOptions(Struct, frozen=True):
    """How one run differs from a plain one."""

    steps: int = 0  # of each optimizer; by default those that were asked for
    data_only: bool = False  # keep no gradients, and only the first weights
    another_seed: bool = False  # in place of the script's own
    tries_collator: bool = False  # whether it can be given stored samples
    uncompiled: bool = False  # even where a change is tested
    ends_epoch: bool = False  # after the steps, and goes on for one more
    short_epochs: list[tuple[int, int]] = []  # a loader's length, and the one that it is to have
    own_hashes: bool = False  # rank 1 is a new interpreter, where forks share one hash seed
    plan: Plan | None = None
    weights: list[dict[str, Key]] = []  # by rank: shards to start from, in place of its own
    damping: float = 1.0  # a factor for every loss
    traced: tuple[int, int] | None = None  # the step to trace, and how many of its micro-batches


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
    options: RunOptions
    batches: str = ""
    pretend_gpus: bool = False
    compiles: bool = False  # torch.compile stays on
    # Dropout stays on. One rank is given the masks of several, and else both sides get one seed.
    replays_dropout: bool = False
    steps_unseen: bool = False  # even though it has an optimizer
    infers: bool = False  # a step is a call of a model
    spawns: bool = False  # the script starts a rank for each GPU that it counts
    layouts: str = ""
    checkout: Checkout | None = None  # of the commit to run, if that is not the working tree


class Stepped(Message):
    count: int


class Imported(Message):
    """The script has imported a slow library, which later runs can find imported already."""

    module: str


class Compared(Message):
    """The steps to compare are recorded. The script goes on, to the end of an epoch."""

    recording: ScriptRecording


class Recorded(Result, kw_only=True):
    recording: ScriptRecording
