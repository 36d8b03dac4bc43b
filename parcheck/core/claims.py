"""The sentences that explain a failed comparison. `diagnose/wording.py` fills in the values.

A guess at the reason does not belong here: on faults that it was not written from, it misleads.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple


class Fact(NamedTuple):
    claim: Claim
    values: Mapping[str, Any]  # numbers, names, members of the mesh, or other facts


class Claim(Enum):
    """Format strings. After a colon stands one of the formats of `wording.Sentences`."""

    def __call__(self, **values: Any) -> Fact:
        return Fact(self, values)

    QUOTED = "{text}"

    # What shows as soon as the two sides are compared.
    MIXED_DTYPES = "It is {dtypes}. The next collective on it would mix them up."
    SHAPE_BY_CHOICES = "With the ranks' choices it has shape {shape}, but the oracle's has another."
    UNTIED = """{names:and_} are one parameter in the oracle, but separate on the ranks. Tie them
        again after sharding, or add their gradients up."""
    OVERWRITES_GRAD_OUTPUT = """Backward overwrites it, and the oracle's does not. Autograd hands
        the same tensor to other branches, as to a residual connection. Work on a clone."""
    SKIPPED_ON_SOME = "Only ranks {ranks} skipped the step. All ranks must agree on an overflow."
    SKIPPED_YET_CHANGED = "The step was skipped, yet it changed."
    ALL_SKIPPED = "Every step was skipped, so no update was checked. Lower the loss scale."
    DRIFT = """Replicas with the same weights and gradients took different steps, and will drift
        apart."""
    IDLE_STATE = """The updates are right, but not this state of the optimizer, on which the next
        update does not depend."""
    STALE_COPY = """It is not its master weight, rounded: the step updates the masters, but they do
        not reach the model. Copy or gather them back after each step."""
    SPURIOUS_ZEROS = """Its gradient is zeros where the oracle's is None, as no rank used it. The
        optimizer skips None, but for zeros it decays the weight or counts a step. Leave that
        gradient None."""
    SCHEDULE_LOST = """The schedule's position is lost: {ahead} steps after the resume the rates
        would be {new}, where the run that was saved has {old}."""
    CANNOT_FAIL = "This check cannot fail, as zeros would pass for {names:commas}: {why}"

    # Single tensors and golden files.
    HOLDS_NAN = "It holds NaN, which equals nothing."
    NAN_ON = "It holds NaN on ranks {ranks}."
    NAN_OR_OVERFLOW = "It holds NaN, or has overflowed."
    COPIES_DIFFER = "The ranks' copies differ."
    DIFFER_FROM = "Ranks {ranks} differ from rank {first}."
    SAME_VALUES = "Ranks {one} and {other} hold the same values. Do they share a random seed?"

    # Shapes and special values.
    DROPPED_ROWS = """Rows {rows:numbers} of dim {dim} are missing, and the others are right:
        {length} // {count} gives each rank {each}, which drops the remainder. Pad, or let the
        pieces be uneven."""
    ORACLE_NAN = "The oracle itself gives NaN in float64, so nothing can match it."
    NON_FINITE = """{count} of {total} elements are NaN or infinite where the oracle's are
        not{ranks}{rows}."""
    POISON = """They come from memory that was never written: from `empty`, or from between the
        elements of a strided input."""
    ON_RANKS = ", on {members:ranks}"
    FILLING_ROWS = ", filling rows {rows:numbers} of dim {dim}"
    COMPLEX = "One side is complex, and the other real."
    COPIES_LAST_BITS = "The ranks' copies differ in their last bits."
    LAST_BITS = "It differs in the last bits only, but must be equal."
    ZEROS = "It is all zeros."
    NO_GRADIENT = """It is zero or missing. Is there a detach, a collective that autograd does not
        know, or code that clears it or keeps it elsewhere?"""

    # Replicas and sums.
    PARTIAL_SUM = """Each rank holds a partial sum: added up over {axes:axes} they match the
        oracle{but}. An all-reduce is missing{declare}."""
    OWN_DATA = """Each rank holds the result of its own data: averaged over {axes:axes} they match
        the oracle. An all-reduce is missing{declare}."""
    FAINTLY_APART = """The ranks step from gradients of their own. Each is within rounding of the
        oracle's, but their mean is far nearer. An all-reduce is missing."""
    DECLARE = ", or declare {layout}"
    WRONG_AXIS = ", times {size}: the sum ran over {axes:axes}, the wrong axis"
    BUT_RESIDUAL = ", but for the residual, which every rank has in full ({name})"
    BUT_BIAS = ", but for a bias, which every rank has in full"
    REPLICAS_APART = "Ranks that should hold the same values do not{which}."
    RIGHT_AND_WRONG = ": it is right on {right:ranks}, wrong on {wrong:ranks}"
    SEED_ALIKE = """Is it seeded, loaded or broadcast alike on every rank? If that is not under
        test, pass load=True."""
    STEPPED_APART = """The gradients matched where they were compared. From there on the ranks
        reduced, clipped, stepped or shared the new weights differently."""
    IDENTICAL_SHARDS = """{members:ranks} hold pieces with the same values, where the oracle's
        differ."""
    SLICE_OF_TERM = """Each rank holds its slice of its own partial sum: the oracle on each shard
        alone gives these, and they add up to its result. A reduce-scatter is missing."""
    SUM_IN_BACKWARD = """The backward of {function} uses only this rank's gradient: with the ranks'
        gradients summed over {axes:axes} there, all match the oracle. When the loss differs by
        rank, a gather's backward is a reduce-scatter, and a copy's an all-reduce."""
    TERMS_USED = """The ranks hold terms that add up to the oracle's, and go on with them as they
        are. An all-reduce is missing."""

    # Factors and offsets.
    TIMES = "It is {factor:times} the oracle's."
    MEANINGS = "Note that {meanings:and_}."
    MAY_BE_TWO = """That may come from {axes:or_} having 2 ranks{also}, or from something else:
        another size would tell."""
    AXES = "{axes:axes}"
    OR_MICROBATCHES = ", from the 2 micro-batches"
    TIMES_ANY = "It is {factor:times} the oracle's, which is no axis's size."
    TIMES_MICROBATCHES = """It is {factor:times} the oracle's, and there are {count} micro-batches.
        Divide by their number exactly once."""
    SIGN = "its sign is wrong"
    AXIS_SIZE = "{size} is the size of {axes:axes}"
    AXIS_RATIO = "this is the size of {top:axes} ({above}) over that of {bottom:axes} ({below})"
    AXIS_SQUARED = "this is the square of the size of {axes:axes}"
    MICROBATCHES = "there are as many micro-batches"
    NOT_AVERAGED = "It is summed, not averaged: if that is meant, leave grad_average= out."
    SAY_AVERAGED = "If it is meant to be averaged, as by DDP and FSDP, say {options:or_}."
    WHOLE_TERMS = "Each rank's term is as large as the whole: is it reduced already, or a mean?"
    TOO_LARGE = "Is there a sum too many, or a division too few?"
    TOO_SMALL = "Is there a division too many, or a sum too few?"
    PART_TIMES = "It is as if the output of {name}, which goes into it, were {factor:times} itself."
    OFF_BY_PART = """It is off by {times:.4g} times the output of {name}, so that output has the
        wrong weight in it."""
    REDUCED_TWICE = "Does every rank put all of it into a sum over the ranks?"
    OFFSET = "Every element is off by {offset:.4g}."
    ROW_OFFSET = """It is off by the same amounts in every row: they vary along {dims:and_}
        only{known}."""
    TIMES_KNOWN = ", and are {count} times {name}"
    BIAS_EVERYWHERE = "Is a bias added on every rank before the reduction? Add it once."
    LEFT_OUT = "Is it left out?"

    # Order.
    PERMUTED = "It has the right values in the wrong order: {how}"
    OTHER_LAYOUT = "the pieces match the oracle as {other}, not as {declared}."
    CUT_FUSED = "Cut a fused weight part by part."
    JOINED_PLAINLY = "it was cut as {layout}, and the pieces were joined end to end."
    CUT_PLAINLY = "it was cut into plain chunks, and they were joined as {layout}."
    BLOCKS_REVERSED = "its {count} blocks of dim {dim} are in reverse, over {axes:axes}."
    REVERSED = "dim {dim} is reversed."
    ROWS_MOVED = "along dim {dim} it holds the oracle's rows {rows:slices}."
    ROWS_MISTAKEN = """Along dim {dim} it holds the oracle's rows {rows:slices}, so some are there
        twice and others not at all."""
    SHARDS_MOVED = "Whole blocks have changed places."
    DIMS_SWAPPED = "it is the oracle's permute{order}, in the shape that it had before."
    SORTED = "sorted, they match the oracle's."
    MISREAD = """The code takes its piece of {name} for one of {layout}: with the values moved
        about in that way, the oracle gives this result."""

    # Places in a tensor.
    SOME_RANKS = "It is wrong on {wrong:ranks} only, and right on {right:ranks}."
    ONE_ROW = "Only row {rows:numbers} of dim {dim} is wrong ({count} of {length}{ranks})."
    SOME_ROWS = "Only rows {rows:numbers} of dim {dim} are wrong ({count} of {length}{ranks})."
    REMAINDER = "That is the remainder of {length} // {count}: integer division drops it."
    AT_EDGES = """They lie at the shard boundaries ({edges:numbers}): look at what should cross
        them, and at what should not."""
    AT_ENDS = """They lie at the outer boundary of the first or last shard, which has no neighbour
        there."""

    # Shards taken alone.
    SHARD_ALONE = "It is what the oracle gives on each rank's shard alone."
    ONE_SHARD = """It is what the oracle gives on the shard of {members:ranks} alone, so the other
        ranks' shards add nothing to it."""
    NO_CARRY = "So nothing of the other shards, or of its own place among them, reaches it."
    SPANS_SHARDS = "Look for what should span the shards, and is taken on one."
    REDUCE_COUNTS = "Reduce sums and counts (of tokens, say) over all shards, then divide."
    MEAN_OF_MEANS = """It is the mean of the oracle's results on each shard{each} alone, not its
        result on the whole."""
    TWO_FAULTS = "It is {factor:times} what it should be, and has a second fault too."
    UNEQUAL = """The shards count unequally ({counts:commas} {what}): add up sums and counts over
        them, and divide once."""
    BATCH_STATISTICS = """Module {module} ({kind}) mixes the rows of its input, so it takes its
        batch statistics on each shard alone."""
    SYNCHRONISE = "Use SyncBatchNorm."
    OF_MICROBATCHES = " of each micro-batch"

    # Precision.
    ONE_CAST = """The line {site} rounds values to 16 bits, and with that line alone in float32 the
        code is right. Keep it in float32, or give compute_dtype= the 16 bits that are meant."""
    LOSES_MORE = """In float32 the same code is right, but in {dtype} it loses far more than the
        oracle does. Accumulate and merge in float32, and round once at the end."""
    CASTS = """With its casts to 16 bits taken out, the same code is right. Keep that step in
        float32, or give compute_dtype= the 16 bits that are meant."""
    TF32 = """Its relative error, {error:.1e}, is what the oracle's matmuls leave in TF32, which
        tl.dot and allow_tf32 use for float32. Give tl.dot input_precision="ieee", or say
        compute_dtype="tf32" if TF32 is meant."""
    WRONG_IN_FLOAT32 = "It is wrong in float32 too."

    # The training loop.
    STALE = """It is what the oracle gives with the weights{part} as they were a step earlier: the
        updated ones have not reached this pass."""
    OF_PART = " of {name}"
    NOT_CLEARED = """It is the oracle's plus the last step's: gradients are not cleared between
        steps."""
    REWEIGHTED = "The micro-batches count with the weights {weights:commas}, not 1/{count} each."
    CLIPPED_BY_HAND = """The gradients are right after backward, and are then scaled by
        {factors:commas} where the oracle scales them by {own:.4g}. Take the norm over all ranks,
        counting each element once."""
    OTHER_NORM = """Every gradient is {factor:times} the oracle's once the script has clipped it.
        Take the norm over all ranks, counting each element once."""
    THROUGH_THE_NORM = """Some gradients are off only through the norm by which the script clips. Of
        the {name}, {fact:clause}"""
    OTHER_STEPPED_NORM = """The gradients are right after backward, but in step {step} the
        optimizers are given {factor:times} the oracle's norm. Look at how they are reduced and
        clipped."""
    CLIPPED_EARLY = """Each rank clips its own gradients, and they are reduced afterwards. Reduce
        them first."""
    WRONG_CLIP = "The gradients are right, but are clipped otherwise than the oracle's."
    WRONG_NORM = "The gradients are right, but this is not their norm."
    SUMMED_NORMS = "The ranks' own norms are {how}, which is not the norm of the whole."
    OWN_NORM = "Each rank clips by the norm of its own gradients alone."
    OVERCOUNTED_NORM = """Replicated gradients are counted once for each rank in the norm. Count
        each element once."""
    NORM_ON_SOME = "It is right on some ranks only, so they clip differently and drift apart."
    SCALED_UP = """Gradients whose norm is below the limit are scaled up to it. Clamp the factor at
        1."""
    UNCLIPPED = "The step is that of the unclipped gradients."
    EACH_CLIPPED = "Each tensor is clipped by its own norm, not by that of all."
    STEP_ON_SHARDS = """It is the step that the optimizer takes on each rank's shard alone. This
        optimizer is not element-wise: gather the whole tensor for it, or reduce its statistics."""
    UNCHANGED = "The gradient is right, but the weight did not change."
    PARTLY_UNCHANGED = "{count} of {total} elements did not change, and the others are right."

    # Parameters and state.
    FROZEN_ON_RANKS = """The parameter {name} is frozen (requires_grad=False) on {members:ranks},
        but the oracle trains it."""
    FROZEN_IN_ORACLE = """The parameter {name} is frozen (requires_grad=False) in the oracle, but
        the ranks give it a gradient."""
    TIED = "The parameters {names:and_} are tied into one on the ranks, but separate in the oracle."
    BUFFER_UNMOVED = "It still has the values that it had before the pass, and the oracle's moves."
    INPUT_UNMOVED = """It still has the values that it was given, and the oracle writes to it. If
        that is only scratch space, pass ignore="{name}"."""
    OTHER_BUFFERS = """The ranks began with other values than the oracle in {names:commas}, and with
        theirs the oracle gives this result."""
    BUFFERS_DIFFER = """Some rank began with other values than the oracle in {names:commas}. That
        was not tested as the cause."""
    RAN_BEFORE = "If the parallel model has run before, copy its state into the oracle first."
    ANOTHER_WEIGHT = "It has the values of the oracle's {name}."
    MOVED_TIMES = "Its change in this pass is {factor:times} the oracle's."
    LOCAL_BATCH = """It is what the oracle's becomes on {whose} shard of the batch alone.
        Reduce the statistics over the ranks before they are applied."""

    # The optimizer.
    OTHER_SETTINGS = "The gradient is right, and the optimizer under test has {settings:and_}."
    STEP_WITH = "It is the step that the oracle's optimizer takes with {change}."
    ALSO_WITH = "It would also take this step with {changes:or_}."
    BOTH = "{one}, and {other}"
    RATE = "a learning rate of {rate:.6g} in place of {own:.6g}"
    SCHEDULE_AT = """That is the rate of the oracle's schedule at step {position}, and this is step
        {step}."""
    OR_FACTOR = "Anything else that makes the step {factor:times} itself would give it too."
    SETTING = "{name} {value} in place of {own}"
    STATE_LOST = "its state lost: no moments, and no step count"
    MOMENTS_LOST = "its moments lost, and its step count kept"
    MOMENT_LOST = "its moment {key} lost"
    COUNT_LOST = "its step count lost, and its moments kept"
    COUNT_OFF = "its step count off by {by:+}"
    UNCORRECTED = "no bias correction"
    STATE_ROUNDED = "its state rounded to {dtype}"
    OVER_RESUME = "This is the first step after resume=: check what it saves and loads."
    NONE_FOR_ZERO = "a gradient of None where the oracle's is zero"
    ZERO_FOR_NONE = "a gradient of zero where the oracle's is None"
    NONE_IS_SKIPPED = "It skips a parameter with None, but a zero still decays it and its moments."

    # A script's start, samples and schedule.
    UNEQUAL_START = """The ranks' copies differ before the first step. Seed the model alike on every
        rank, or broadcast its weights."""
    OTHER_START = """It starts from other values than the oracle's, which another seed leaves as
        they are."""
    OTHER_SIZE = "Its root mean square starts at {size:.3g}, and the oracle's at {own:.3g}."
    CHECK_KEYS = (
        "Check that a checkpoint's keys fit the wrapped model, and that all is initialised."
    )
    FILL_AGAIN = "Fill it again after to_empty, and from all of the data if it is a statistic."
    DRIFTED = """Its copies started equal, and are apart after {steps} steps. Reduce its gradient
        over the ranks that hold it."""
    BUFFER_APART = """The model reads this buffer, and each rank changes its copy in its own way.
        Reduce what goes into it."""
    DRIFTED_AFTER_EPOCH = """Its copies were equal until the end of an epoch, and are apart a step
        later. Look at what is loaded, unwrapped or changed there on some ranks only."""
    AFTER_EPOCH = "An epoch has ended."
    METRICS_APART = """The schedule follows a metric that is {least:.6g} on one rank and {most:.6g}
        on another, so their rates will part. Reduce the metric first."""
    RATES_APART_AFTER_EPOCH = """After it the ranks' learning rates are {rates:and_}. Step the
        scheduler on every rank."""
    OTHER_COPY = "No optimizer trains it, and it moves otherwise than the oracle's."
    UNMOVED_COPY = """No optimizer trains it. The oracle's moves, but on rank 0, which usually saves
        it, it stays as it is."""
    RIGHT_UNCOMPILED = """With torch.compile switched off, the loss and the gradients match. Look
        for code that acts otherwise when it is traced, and then at the compiler."""
    OTHER_DROPOUT = "Dropout has the rates {rates:and_}, and in the oracle {own:and_}."
    REDRAWN = """Backward recomputes it with other masks than the forward pass had, and the oracle's
        does not. Restore the generator's state, as checkpoint's preserve_rng_state does."""
    REDRAWN_BY_ORACLE = """The oracle's backward recomputes it with other masks than its forward
        pass had, and this one does not."""
    OTHER_STEP_COUNTS = "The ranks took different numbers: {counts:commas}."
    STEP_AT_OTHER_TIMES = """The ranks step at different times, and drift apart. Skip a step on all
        or none."""
    EVAL_MODE = (
        "In step {step}, {module} is in eval mode on {ranks} only. Call model.train() there."
    )
    NOT_IN_OPTIMIZER = "The oracle steps this parameter, but here no optimizer holds it."
    LOCAL_BATCH_NORM = """From {module} on, BatchNorm takes its statistics from each rank's own
        samples, and all else matches.
        Use SyncBatchNorm, or accept it with --local-batch-norm."""
    SAME_BATCHES = """{ranks} are data-parallel, but read the same batches in every step, so they
        compute the same gradient."""
    REPEATED_SAMPLES = """{repeats} of the {read} samples that the ranks read had been read by
        another rank, where one rank alone repeats {own:.0%}."""
    OWN_SAMPLES = """Give each its own: a DistributedSampler, or a seed or offset that depends on
        the rank."""
    SHORT_EPOCH = "An epoch has {total} samples in all, and the oracle's has {own}."
    SPLIT_ONCE = "Split the data between the ranks once: by hand, by a sampler or by the library."
    OVERLAPPING_EPOCH = """The ranks read {read} samples in an epoch, but only {distinct} different
        ones, where the oracle reads {own}. Give their samplers the same seed."""
    SAME_SHUFFLE = """The next epoch has the same batches in the same order, where the oracle's is
        shuffled anew. Call the sampler's set_epoch before each epoch."""
    SHUFFLED_APART = """Of the first {read} samples of an epoch, {repeats} are read by several
        ranks, whose datasets have them at different indices. Split and shuffle the data from the
        same seed on every rank."""
    PREPARED_APART = """{ranks} hold the same samples, as their field {same} shows, but the field
        {field} differs between them. Make labels and statistics from all the data, in one order."""
    COLLATED_APART = """Of the same samples, the collator makes another field {field} on rank {rank}
        than at one rank."""
    COLLATED_TOGETHER = """The collator makes a sample's field {field} from the other samples of its
        batch too, and so from each rank's own. Take statistics from all the data."""
    OTHER_DATA = "The two sides read other data: their {field} differs."
    SAME_BUT = "The two sides read the same samples, but their {field} differs."
    PEERS_READ_APART = """Ranks {ranks:numbers} share one model's layers, but read different
        batches. Give them the same."""
    CUT_APART = """The ranks' parts of {first} make the oracle's samples, but their parts of {field}
        do not make what belongs to those. Cut both alike, and shift labels before the cut."""
    OTHER_TOKEN = """After call {call}, whose output is right, the ranks go on with the token
        {token} in row {row}. The likeliest is {own}, and it is no near-tie."""
    MASKS_APART = """Ranks {ranks:numbers} hold copies of one activation at {line}, and drop other
        values of it. Seed the ranks that share a layer alike."""
    OTHER_TOKENS = """Ranks {ranks:numbers} share one model's layers and a prompt, but go on with
        other tokens. Sample with one seed, or broadcast the tokens."""
    OTHERS_VALUES = """On the ranks, {name} starts with the values of the oracle's {source}. Check
        which layers or experts each rank takes, and its seed."""
    HELD_BY_NONE = """No rank holds it. Check how the layers or the experts are divided where their
        number is no multiple of the ranks'."""
    SAME_SHARDS = """Ranks {ranks:numbers} start their shards of it with the same values, so they
        stay copies of each other. Cut them from one weight, or seed each rank in its own way."""
    HIDDEN_BY_CLIP = """Where they are too small to be clipped, the optimizer gets {factor:times}
        the oracle's gradients. The clip hides that in the steps compared."""
    HIDDEN_BY_OPTIMIZER = """It differs only with a loss so small that neither a clip nor Adam hides
        a factor in the gradients. Look at how they are reduced, and at the optimizer's eps."""
    RATES_APART = "It differs between ranks: {rates:and_}. Step the scheduler on every rank."
    RATE_AFTER_EPOCH = "After an epoch it is {rate:.4g}, and the oracle's is {own:.4g}."
    LEFT_IN_EVAL_MODE = """After an epoch, {module} is still in eval mode, where the oracle's trains
        again. Call train() after the validation."""
    BROADCAST_BY_DDP = """DDP sends rank 0's weights to its whole group: give it the data-parallel
        one as process_group."""
    OTHER_RATES = "It is {rates}, and the oracle's is {own}."
    UNRELATED_RATE = """It is {ratio} times the oracle's, which neither the world, the batch nor
        their roots explain."""
    LATER_RATES = """It agrees in the steps compared, but {ahead} steps later it would be
        {rate:.4g}, and the oracle's {own:.4g}."""
    EXTRA_STEPS = "The scheduler was stepped {theirs} times where the oracle's was stepped {own}."
    WITH_THE_WORLD = "The schedule's length or its pace depends on the world."
    ONCE_A_STEP = "Advance it once a step."
    GROUPS_APART = "Against the oracle's it is {ratios}. Check each weight's group."

    # The stage, where nothing more is known.
    ANOTHER_STEP = """No known fault fits. The gradient matches, and the oracle's optimizer takes
        another step from it: so look at what happens after backward."""
    AFTER_FORWARD = """No known fault fits. The outputs match, so look at how the gradients flow
        back, and at what is done to them afterwards."""
    AFTER_LOSS = """No known fault fits. The loss matches, but it is all that was compared of the
        forward pass, so the fault may lie in either pass."""
    NO_FIT = "No known fault fits the numbers."
    NOT_RESTORED = "It is not what it was before resume=: check what that saves and loads."
    BUILD_ALIKE = """Look at how it is made, cut and loaded. If that is not under test, pass
        load=True."""

    # The first wrong module.
    AT_MODULE = "At the {side} of {module}, {fact:clause}"
    AT_GRADIENT = "In backward at the {side} of {module}, {fact:clause}"
    OUTPUT_FIRST = "The output of {module} is the first to go wrong."
    INPUT_FIRST = "The output of {module} is the first to go wrong, as its input is."
    BEFORE_CALL = "{caller} is the first to go wrong, in its own code before it calls {module}."
    LEAVES_FIRST = "In backward, the gradient that leaves {module} is the first to go wrong."
    REACHES_FIRST = "In backward, the gradient that reaches {module} is the first to go wrong."
    OWN_CODE = "That is in {caller}'s own code."
    OUTER_CODE = "That is in the code around the submodules."
    WEIGHT_FIRST = "In backward, {module} is the first whose weights get a wrong gradient."
    ALL_RIGHT = "Every submodule's {kind} is right: look in the code around them."
    OUTPUT_UNSUMMED = "The output of {module} is {layout}, and is never summed."
    GRADIENT_UNSUMMED = "The gradient that leaves {module} is {layout}, and is never summed."
    ADDED_IN = "It goes wrong where the output of {module} is used."

    # The lines whose values the oracle does not have.
    STOPS_MATCHING = """From the last values that match the oracle's to the wrong result, the code
        runs through {ranges:commas}."""
    WRONG_LINE = """At {site}, the operands are right and the result is wrong, and
        all later steps are as in the oracle: `{code}`. Mend it, or add a collective that is missing
        just before it. The way to the wrong result runs through {ranges:commas}."""
    STOPS_SHORT = """The oracle has these values too, on its way, whole or as the ranks' shares. So
        a step or a term may be missing. They come through {ranges:commas}."""

    # What autograd was not told.
    IGNORES_GRAD_OUTPUT = """The backward of {function} ignores its grad_output{which}: with zeros
        in its place, this gradient stays as it is."""
    FOR_OUTPUT = " for its output {index}"
    PLAIN_COLLECTIVE = """{name} needs a gradient, and goes into the {op} at {site}, which autograd
        does not record. No gradient comes back from the other ranks that way: that takes an
        autograd.Function, or torch.distributed.nn."""

    # A search that was cut short.
    OUT_OF_TIME = "It ran out of time, so not every known fault was tried."
    RERUN_DIFFERS = """It made no use of reruns, in which the parallel side gave other values. Does
        it draw random numbers, or keep state from one pass to the next?"""
    IN_PLACE_FAILED = """It took one more pass on the model itself, which raised or fell out of
        step. Build a DDP or FSDP model anew before using it again."""
    RERUN_FAILED = "It gave up running the parallel side again, which raised or fell out of step."
