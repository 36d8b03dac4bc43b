"""A slice of each sweep, and the silent faults that the sweeps have found.

A fault is a strict expected failure on the version that has it, so a release that mends it shows.
"""

from importlib.metadata import version
from importlib.util import find_spec

import pytest
from operations import SHAPES, check_operation, placements_of
from torch.distributed.tensor import Shard

from parcheck import Mismatch, dist_test

pytestmark = dist_test(world=2, dtype="float32")


def fault_of(package, release):
    if not find_spec(package) or not version(package).startswith(f"{release}."):
        return pytest.mark.skip(reason=f"this fault was found in {package} {release}")
    return pytest.mark.xfail(reason=f"{package} {release}", raises=Mismatch, strict=True)


@pytest.mark.parametrize("name", ["softmax-0", "layer_norm", "mm", "mse_loss-sum"])
def test_operation(ctx, name):
    for placements in placements_of(name):
        check_operation(ctx, name, SHAPES["uneven"], placements)


LOSSES = ["mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy"]


@fault_of("torch", "2.13")
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((f"{loss}-mean", "even") for loss in LOSSES),
        ("binary_cross_entropy_with_logits-mean", "uneven"),
        ("cross_entropy-ignore", "even"),
        ("cross_entropy-weight", "even"),
        ("norm-inf", "even"),
    ],
)
def test_fault_of_dtensor(ctx, name, shape):
    check_operation(ctx, name, SHAPES[shape], [Shard(0)] * len(placements_of(name)[0]))


@pytest.mark.parametrize(("architecture", "plan"), [("gemma2", "fsdp"), ("mixtral", "ep")])
def test_architecture(ctx, tmp_path, architecture, plan):
    import tiny_models  # it skips the test where transformers is too old

    tiny_models.check_plan(ctx, tmp_path, tiny_models.tiny(architecture), plan)


@fault_of("transformers", "5.27")
@pytest.mark.parametrize(
    ("architecture", "plan", "flipped"),
    [
        ("apertus", "tp", ""),
        ("apertus1p5_text", "tp", ""),
        ("glm4_moe", "tp", "use_qk_norm"),
        ("phi", "tp", "qk_layernorm"),
        ("hrm_text", "tp", ""),
        ("bailing_hybrid", "fsdp", ""),
        ("kimi_linear", "fsdp", ""),
        ("olmo_hybrid", "fsdp", ""),
        ("falcon_h1", "fsdp", ""),
        ("doge", "fsdp", "is_moe"),
    ],
)
def test_fault_of_transformers(ctx, tmp_path, architecture, plan, flipped):
    import tiny_models

    tiny_models.check_plan(ctx, tmp_path, tiny_models.tiny(architecture, [flipped]), plan)
