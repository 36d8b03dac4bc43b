import pytest
from mismatches import says
from test_script_verdicts import needs

from parcheck.core.claims import Claim
from parcheck.errors import Reason
from parcheck.results import Cause

MODEL = "--steps 2 model_parallel.py"


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (f"--world 4 {MODEL} --tp 2 --layers 1 --data inline", "(dp=2, tp=2)"),
        (
            f"--world 4 {MODEL} --cp 2 --layers 1 --data inline",
            "context parallelism over 2, 2 shares",
        ),
        (f"{MODEL} --cp 2 --data collator", "context parallelism over 2"),
        (f"{MODEL} --cp 2 --layers 1 --data dataset", "context parallelism over 2"),
        ("sending_layers.py", "pipeline parallelism over 2"),
        (f"{MODEL} --ep 2 --layers 1", "expert parallelism"),
        (f"--layouts layouts:LAYOUTS {MODEL} --tp 2 --layers 1 --odd-fusion", "tensor parallelism"),
        ("torch_pipeline.py", "pipeline parallelism over 2"),
        ("zero_by_hand.py by-hand", "before the script reduced them"),
        ("zero_by_hand.py by-hand loader", "the DataLoader's samples"),
        ("beside.py", "gradients (18)"),
        ("chunked_loss.py", "in 1 micro-batch"),
        ("beside.py functional", "gradients (18)"),
        needs("megatron", "--world 4 --steps 2 megatron_gpt.py", "Megatron, pipeline"),
        ("--world 3 zero_by_hand.py masters", "before the script reduced them"),
    ],
)
def test_correct_scripts_pass(script, words, shown):
    answer = script(words)
    assert (answer.code, answer.cell["status"]) == (0, "pass"), answer.text
    assert answer.kinds("pass") >= {"weight", "loss", "gradient", "update"}
    assert shown in answer.text
    assert "dropout off" not in answer.text


def test_the_account_has_the_stages_and_what_was_assumed(script):
    answer = script(f"--world 4 {MODEL} --tp 2 --pp 2 --dropout 0.1")
    assert answer.cell["status"] == "pass" and "dropout off" not in answer.text, answer.text
    assert "Packed(0, (16, 8, 8)) over tp" in answer.text
    held = {each["name"]: each for each in answer.cell["account"]["weights"]}
    assert held["layers.1.qkv.weight"]["ranks"] == [2, 3]
    assert held["embed.weight"]["stages"] == [0, 0, 1, 1]
    assert held["layers.0.qkv.weight"]["is_assumed"]
    assert not held["layers.0.norm.weight"].get("is_assumed")


def test_a_script_that_spawns_and_generates_has_its_outputs_compared(script):
    answer = script("--device cpu generating.py")
    assert (answer.code, answer.kinds("pass")) == (0, {"weight", "output"}), answer.text
    assert "for 4 calls" in answer.text


@pytest.mark.parametrize(
    ("words", "cause", "claim", "value"),
    [
        (f"{MODEL} --tp 2 --layers 1 --fault backward", Cause.MISSING_REDUCTION, None, "head"),
        (f"{MODEL} --tp 2 --layers 1 --clip --fault feed", None, Claim.THROUGH_THE_NORM, "layers"),
        (f"{MODEL} --tp 2 --layers 1 --fault data", None, None, "give them the same batch"),
        (f"{MODEL} --tp 2 --layers 1 --fault scale", None, None, "the fault is the script's"),
        (f"{MODEL} --tp 2 --layers 1 --fault seed", Cause.IDENTICAL_SHARDS, Claim.SAME_SHARDS, ""),
        (
            f"{MODEL} --tp 2 --layers 1 --dropout 0.2 --fault masks",
            Cause.WRONG_DRAW,
            Claim.MASKS_APART,
            "",
        ),
        (f"{MODEL} --pp 2 --fault undivided", Cause.SCALED, Claim.TIMES, "2 times"),
        (f"{MODEL} --pp 2 --fault untied", Cause.MISSING_REDUCTION, None, "embed.weight"),
        (f"{MODEL} --pp 2 --fault schedule", Cause.SCHEDULE, Claim.RATES_APART, "0.02 on rank 0"),
        (f"{MODEL} --pp 2 --layers 3", Cause.MISSING_TENSOR, Claim.HELD_BY_NONE, "layers.2"),
        (f"{MODEL} --cp 2 --data inline --fault labels", None, Claim.CUT_APART, ""),
        (f"{MODEL} --ep 2 --layers 1 --fault experts", Cause.SCALED, Claim.TIMES, "experts"),
        ("torch_pipeline.py repeated", Cause.WRONG_START, Claim.OTHERS_VALUES, "0.0.weight"),
        ("torch_pipeline.py swapped", None, None, "step 1"),
        ("zero_by_hand.py unreduced", Cause.WRONG_UPDATE, None, ""),
        ("zero_by_hand.py local-norm", Cause.CLIPPING, Claim.OTHER_STEPPED_NORM, "step 1"),
        ("zero_by_hand.py by-hand local-norm", Cause.WRONG_UPDATE, None, ""),
        ("zero_by_hand.py by-hand summed", Cause.WRONG_UPDATE, Claim.HIDDEN_BY_OPTIMIZER, ""),
        ("zero_by_hand.py by-hand summed sgd", Cause.WRONG_UPDATE, Claim.HIDDEN_BY_OPTIMIZER, ""),
        ("beside.py one-optimizer counted-twice", Cause.CLIPPING, Claim.OTHER_NORM, "0.7071"),
        ("beside.py one-optimizer unreduced", Cause.MISSING_REDUCTION, None, "0.bias"),
        ("chunked_loss.py slope", Cause.WRONG_BACKWARD, Claim.LEAVES_FIRST, "leaves bend"),
        ("chunked_loss.py rolled", Cause.PERMUTED, Claim.OUTPUT_FIRST, "output of faint"),
        ("chunked_loss.py rolled buried", Cause.UNEXPLAINED, Claim.AFTER_LOSS, "faint"),
        ("chunked_loss.py rolled-gradient", Cause.WRONG_BACKWARD, Claim.WEIGHT_FIRST, "faint"),
        ("--device cpu generating.py cache", None, None, "step 3"),
        ("--device cpu generating.py order", Cause.WRONG_CHOICE, Claim.OTHER_TOKEN, "call 1"),
    ],
)
def test_faults_are_caught_and_named(script, words, cause, claim, value):
    answer = script(words)
    assert answer.code == 1, answer.text
    assert cause is None or answer.cell["cause"] == cause, answer.text
    assert claim is None or says(answer.text, claim), answer.text
    assert value in answer.text, answer.text


@pytest.mark.parametrize(
    ("words", "reason", "shown"),
    [
        (
            f"{MODEL} --tp 2 --layers 1 --odd-fusion",
            Reason.SHARDED_BY_HAND,
            '"layers.*.feed.gate_up.weight": Shard(0), # [54, 16] at one rank and [27, 16]',
        ),
        (f"{MODEL} --pp 2 --layers-a-stage 1", Reason.UNPAIRED, "layers"),
        ("zero_by_hand.py by-hand rate", Reason.SCHEDULE_UNCLEAR, "2 times the oracle's"),
        (f"--layouts layouts:MISFIT {MODEL} --tp 2", Reason.BAD_OPTION, "does not fit"),
        (f"--layouts layouts:NONE {MODEL} --tp 2", Reason.BAD_OPTION, "NONE"),
    ],
)
def test_what_cannot_be_paired_is_refused(script, words, reason, shown):
    answer = script(words)
    assert answer.code == 4, answer.text
    assert answer.cell["message"].startswith(f"Cannot tell ({reason})"), answer.text
    assert shown in answer.text, answer.text
