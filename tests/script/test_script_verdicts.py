from importlib.util import find_spec

import pytest

from parcheck.launch.devices import has_gpu_files

TRAINING = {"weight", "loss", "gradient", "update", "samples", "schedule"}


def needs(package, *values):
    missing = pytest.mark.skipif(not find_spec(package), reason=f"{package} is not installed")
    return pytest.param(*values, marks=missing)


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("loader_ddp.py", "8 samples a step from ranks 0, 1, padded"),
        ("batches_by_hand.py", "given to one rank in 4 micro-batches"),
        ("--world 4 --one-rank-args '--tp 1' sharded.py --tp 2", "from ranks 0, 2"),
        ("images.py sync", "the DataLoader and the arguments"),
        ("--local-batch-norm images.py", "each rank has its own statistics"),
        ("fine_tuning.py", "with another seed"),
        ("fine_tuning.py compress", "bf16_compress_hook was switched off"),
        ("--device cpu sharded.py", "Shards of 0.weight start with the same values"),
        ("--steps 1 long_sums.py batch-norm", "buffers (6)"),
        ("--steps 1 --world 4 long_sums.py group-norm", "gradients (8)"),
        ("--steps 1 long_sums.py sharded-clip", "norms (1)"),
        ("--steps 1 long_sums.py own-clip", "clipped gradients (2)"),
        ("prefetching.py", "16 samples a step"),
        ("odd.py", "from __main__:get_batch"),
        needs("accelerate", "libraries.py trainer", "16 samples a step"),
        needs("accelerate", "libraries.py accelerate", "clipped gradients"),
        needs("lightning", "libraries.py lightning", "in 2 micro-batches"),
        needs("deepspeed", "libraries.py zero2", "in 4 micro-batches"),
        needs("deepspeed", "libraries.py zero3", "in 4 micro-batches"),
    ],
)
def test_correct_scripts_pass(script, words, says):
    answer = script(words)
    assert (answer.code, answer.cell["status"]) == (0, "pass"), answer.text
    assert answer.kinds("pass") >= TRAINING
    assert says in answer.text


@pytest.mark.skipif(not has_gpu_files(), reason="needs a GPU")
def test_a_matmul_whose_kernel_depends_on_the_batch_is_no_difference(script):
    answer = script("--world 4 --steps 1 vocabulary.py")
    assert answer.cell["status"] == "pass", answer.text


@pytest.mark.skipif(not has_gpu_files(), reason="needs a GPU")
@pytest.mark.parametrize("fault", ["race", "early"])
def test_recording_a_script_hides_none_of_its_races(script, fault):
    answer = script(f"prefetching.py {fault}")
    assert answer.cell["cause"] == "stream-race", answer.text


@pytest.mark.parametrize(
    ("words", "cause", "says"),
    [
        ("loader_ddp.py --fault no-sampler", "same-samples", "ranks 0, 1"),
        ("loader_ddp.py --fault local-count", "local-statistic", "step 1"),
        ("loader_ddp.py --fault schedule", "schedule", "stepped 4 times"),
        ("loader_ddp.py --fault eval", "replicas-differ", "3 is in eval mode on rank 0"),
        ("loader_ddp.py --fault barrier", "collective-mismatch", "barrier()"),
        ("batches_by_hand.py seed", "replicas-differ", "embed.weight"),
        ("batches_by_hand.py unreduced", "missing-reduction", "outside any module"),
        ("batches_by_hand.py clip", "clipping", "Reduce them first"),
        ("--steps 1 long_sums.py own-clip norm", "clipping", "clipped otherwise"),
        (
            "--steps 1 long_sums.py batch-norm local",
            "local-statistic",
            "in forward, 1 is the first",
        ),
        ("sharded.py --fault clip", "clipping", "right after backward"),
        ("--one-rank-args '' sharded.py --tp 2 --fault reader", "different-samples", "ranks 0, 1"),
        ("--one-rank-args '--fault gate' sharded.py --tp 2 --fault gate", "unexplained", "1.down"),
        ("images.py", "local-statistic", "--local-batch-norm"),
        ("fine_tuning.py keys", "wrong-start", "backbone.weight is wrong"),
        ("fine_tuning.py size", "wrong-start", "root mean square"),
        ("fine_tuning.py buffer", "wrong-buffer", "positions.angles"),
        ("fine_tuning.py groups", "wrong-update", "20 times for backbone.weight, and 2 times"),
        ("fine_tuning.py twice", "missing-samples", "about 48 samples"),
        ("sharded.py --fault doubled", "scaled", "step 1"),
        ("odd.py stride", "same-samples", "read by another rank"),
        ("odd.py atomics", "same-samples", "same batches in every step"),
        ("prefetching.py samples", "same-samples", "ranks 0, 1"),
        ("odd.py skip", "replicas-differ", "ranks"),
        ("odd.py crash", "crash", "SIGABRT"),
        needs("accelerate", "libraries.py accelerate schedule", "schedule", "stepped 4 times"),
        needs("lightning", "libraries.py lightning samples", "same-samples", "ranks 0, 1"),
        needs("deepspeed", "libraries.py zero1 scaled", "scaled", "2 times"),
    ],
)
def test_faults_are_caught_and_named(script, words, cause, says):
    answer = script(words)
    assert (answer.code, answer.cell["cause"]) == (1, cause), answer.text
    assert says in answer.text


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("sharded.py --tp 2", "--one-rank-args"),
        ("odd.py spawn", "starts its own processes"),
        ("odd.py broken", "no such dataset"),
        ("odd.py no-group", "never made a process group"),
        ("odd.py by-hand", "sharded by hand"),
        ("odd.py pipeline", "pipeline"),
        ("odd.py stale", "no gradient was seen"),
        ("odd.py no-step", "no optimizer took a step"),
        ("--batches odd:get_batch odd.py no-rate", "no update is larger"),
        ("odd.py sequence", "such as the sequence"),
        ("odd.py divisor", "fixed batch size"),
        ("--batches odd:get_batch odd.py python-random", "random numbers"),
        ("--batches odd:nothing odd.py", "defines no function nothing"),
    ],
)
def test_what_cannot_be_told_is_refused_with_the_reason(script, words, reason):
    answer = script(words)
    assert (answer.code, answer.cell["cause"]) == (4, "cannot-tell"), answer.text
    assert reason in answer.text
