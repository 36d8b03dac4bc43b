"""Parallel MHA: a small version of flash-attention's grid."""

import pytest
from mha_case import check_mha

pytestmark = pytest.mark.dist_test(
    world=[1, 2, 3, 4, 8], dtype=["float32", "float16", "bfloat16"], overlap=True
)


@pytest.mark.parametrize("sequence_parallel", [False, True], ids=["tp", "sp"])
@pytest.mark.parametrize("head", [4, 8], ids="head{}".format)
@pytest.mark.parametrize("width", [192, 384], ids="width{}".format)
def test_mha(ctx, width, head, sequence_parallel):
    check_mha(ctx, width=width, head=head, seqlen=12, sequence_parallel=sequence_parallel)
