from importlib.util import find_spec

import pytest
from mismatches import says

from parcheck.core.claims import Claim
from parcheck.errors import Reason
from parcheck.launch.devices import has_gpu_files
from parcheck.results import Cause

TRAINING = {"weight", "loss", "gradient", "update", "samples", "schedule"}


def needs(package, *values):
    missing = pytest.mark.skipif(not find_spec(package), reason=f"{package} is not installed")
    return pytest.param(*values, marks=missing)


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("loader_ddp.py", "8 samples a step from ranks 0, 1, padded"),
        ("batches_by_hand.py", "given to the oracle in 4 micro-batches"),
        ("--world 4 --one-rank-args '--tp 1' sharded.py --tp 2", "from ranks 0, 2"),
        ("images.py sync", "samples and the arguments"),
        ("--local-batch-norm images.py", "each rank has its own statistics"),
        ("fine_tuning.py", "with another seed"),
        ("fine_tuning.py narrow", "gradients (12)"),
        ("fine_tuning.py compress", "bf16_compress_hook was switched off"),
        ("--device cpu sharded.py", "Shards of 0.weight start with the same values"),
        ("--steps 1 long_sums.py batch-norm", "buffers (6)"),
        ("--steps 1 --world 4 long_sums.py group-norm", "gradients (8)"),
        ("--steps 1 long_sums.py sharded-clip", "norms (1)"),
        ("--steps 1 long_sums.py own-clip", "clipped gradients (2)"),
        ("prefetching.py", "16 samples a step"),
        ("--strict key_bias.py", "a weight whose gradient is zero"),
        ("odd.py", "from __main__:get_batch"),
        ("flat_shards.py", "clipped gradients (39)"),
        ("--world 3 flat_shards.py --own-parameters --bfloat16", "clipped gradients (39)"),
        needs("accelerate", "libraries.py trainer", "16 samples a step"),
        needs("accelerate", "libraries.py accelerate", "clipped gradients"),
        needs("lightning", "libraries.py lightning", "in 2 micro-batches"),
        needs("deepspeed", "libraries.py zero2", "in 4 micro-batches"),
        needs("deepspeed", "libraries.py zero3", "in 4 micro-batches"),
    ],
)
def test_correct_scripts_pass(script, words, shown):
    answer = script(words)
    assert (answer.code, answer.cell["status"]) == (0, "pass"), answer.text
    assert answer.kinds("pass") >= TRAINING
    assert shown in answer.text


@pytest.mark.skipif(not has_gpu_files(), reason="needs a GPU")
def test_a_matmul_whose_kernel_depends_on_the_batch_is_no_difference(script):
    answer = script("--world 4 --steps 1 vocabulary.py")
    assert answer.cell["status"] == "pass", answer.text


@pytest.mark.skipif(not has_gpu_files(), reason="needs a GPU")
@pytest.mark.parametrize("fault", ["race", "early"])
def test_recording_a_script_hides_none_of_its_races(script, fault):
    answer = script(f"prefetching.py {fault}")
    assert answer.cell["cause"] == Cause.STREAM_RACE, answer.text


# The words, the cause, the claim that is made, and a value that the message must have.
FAULTS = [
    ("loader_ddp.py --fault no-sampler", Cause.SAME_SAMPLES, Claim.SAME_BATCHES, "ranks 0, 1"),
    ("loader_ddp.py --fault local-count", Cause.LOCAL_STATISTIC, Claim.MEAN_OF_MEANS, "step 1"),
    ("loader_ddp.py --fault local-share", Cause.SCALED, Claim.TWO_FAULTS, "2 times"),
    ("loader_ddp.py --fault schedule", Cause.SCHEDULE, Claim.EXTRA_STEPS, "4 times"),
    ("loader_ddp.py --fault eval", Cause.REPLICAS_DIFFER, Claim.EVAL_MODE, "rank 0"),
    ("loader_ddp.py --fault barrier", Cause.COLLECTIVE_MISMATCH, None, "barrier()"),
    ("batches_by_hand.py seed", Cause.REPLICAS_DIFFER, Claim.UNEQUAL_START, "embed.weight"),
    ("batches_by_hand.py unreduced", Cause.MISSING_REDUCTION, None, "outside any module"),
    ("batches_by_hand.py unreduced float16", Cause.MISSING_REDUCTION, None, "float16"),
    ("batches_by_hand.py clip", Cause.CLIPPING, Claim.CLIPPED_EARLY, ""),
    ("--steps 1 long_sums.py own-clip norm", Cause.CLIPPING, Claim.WRONG_CLIP, ""),
    ("--steps 1 long_sums.py batch-norm local", Cause.LOCAL_STATISTIC, Claim.LOCAL_BATCH_NORM, ""),
    ("sharded.py --fault clip", Cause.CLIPPING, Claim.CLIPPED_BY_HAND, ""),
    ("images.py", Cause.LOCAL_STATISTIC, Claim.LOCAL_BATCH_NORM, "--local-batch-norm"),
    ("fine_tuning.py keys", Cause.WRONG_START, Claim.OTHER_START, "backbone.weight"),
    ("fine_tuning.py narrow-ranks", Cause.UNEXPLAINED, None, "the output of head"),
    ("fine_tuning.py size", Cause.WRONG_START, Claim.OTHER_SIZE, ""),
    ("fine_tuning.py buffer", Cause.WRONG_BUFFER, Claim.OTHER_START, "positions.angles"),
    ("fine_tuning.py groups", Cause.WRONG_UPDATE, Claim.GROUPS_APART, "20 times for backbone"),
    ("fine_tuning.py twice", Cause.MISSING_SAMPLES, Claim.SHORT_EPOCH, "48"),
    ("sharded.py --fault doubled", Cause.SCALED, None, "step 1"),
    ("odd.py stride", Cause.SAME_SAMPLES, Claim.REPEATED_SAMPLES, ""),
    ("odd.py atomics", Cause.SAME_SAMPLES, Claim.SAME_BATCHES, ""),
    ("prefetching.py samples", Cause.SAME_SAMPLES, Claim.SAME_BATCHES, "ranks 0, 1"),
    ("odd.py skip", Cause.REPLICAS_DIFFER, None, "ranks"),
    ("odd.py crash", Cause.CRASH, None, "SIGABRT"),
    ("flat_shards.py --fault local-clip", Cause.CLIPPING, Claim.OWN_NORM, ""),
    ("flat_shards.py --own-parameters --fault averaged-twice", Cause.SCALED, Claim.TIMES, "1/2"),
    (
        "--one-rank-args '' sharded.py --tp 2 --fault reader",
        *(Cause.DIFFERENT_SAMPLES, Claim.PEERS_READ_APART, "anks 0, 1"),
    ),
    (
        "--one-rank-args '--fault gate' sharded.py --tp 2 --fault gate",
        *(Cause.UNEXPLAINED, Claim.BEFORE_CALL, "1.down"),
    ),
    needs("accelerate", "libraries.py accelerate schedule", Cause.SCHEDULE, Claim.EXTRA_STEPS, "4"),
    needs("lightning", "libraries.py lightning samples", Cause.SAME_SAMPLES, None, "ranks 0, 1"),
    needs("deepspeed", "libraries.py zero1 scaled", Cause.SCALED, Claim.TIMES, "2 times"),
]


@pytest.mark.parametrize(("words", "cause", "claim", "value"), FAULTS)
def test_faults_are_caught_and_named(script, words, cause, claim, value):
    answer = script(words)
    assert (answer.code, answer.cell["cause"]) == (1, cause), answer.text
    assert claim is None or says(answer.text, claim), answer.text
    assert value in answer.text


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("sharded.py --tp 2", Reason.FAILS_AT_ONE_RANK),
        ("--world 3 odd.py spawn", Reason.OTHER_WORLD),
        ("odd.py broken", Reason.FAILS_AT_ONE_RANK),
        ("odd.py no-group", Reason.NO_PROCESS_GROUP),
        ("--device cpu odd.py gpus-only", Reason.NEEDS_GPUS),
        ("--device cpu odd.py to-itself", Reason.NEEDS_GPUS),
        ("odd.py stale", Reason.NO_GRADIENT),
        ("odd.py infinite", Reason.OVERFLOW),
        ("odd.py no-step", Reason.NO_STEP),
        ("--batches odd:get_batch odd.py no-rate", Reason.NO_UPDATE),
        ("odd.py sequence", Reason.SPLIT_SAMPLES),
        ("odd.py divisor", Reason.FIXED_BATCH_SIZE),
        ("--batches odd:get_batch odd.py python-random", Reason.UNREPEATABLE),
        ("--batches odd:nothing odd.py", Reason.BAD_OPTION),
    ],
)
def test_what_cannot_be_told_is_refused_with_the_reason(script, words, reason):
    answer = script(words)
    assert (answer.code, answer.cell["cause"]) == (4, Cause.CANNOT_TELL), answer.text
    assert answer.cell["message"].startswith(f"Cannot tell ({reason})"), answer.text
