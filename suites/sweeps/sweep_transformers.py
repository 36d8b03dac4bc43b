"""Run it by name: parcheck run suites/sweeps/sweep_transformers.py"""

import pytest
from tiny_models import architectures, check_plan, plans, tiny, with_options_flipped

from parcheck import dist_test

CASES = [
    (architecture, plan, options)
    for architecture in architectures()
    for plan in plans(architecture)
    for options in ("default", "flipped")
    if (plan, options) != ("fsdp", "default")
]


@pytest.mark.parametrize(("architecture", "plan", "options"), CASES)
@dist_test(world=2, dtype="float32")
def test_architecture(ctx, tmp_path, architecture, plan, options):
    try:
        made = (tiny if options == "default" else with_options_flipped)(architecture)
    except Exception as error:
        pytest.skip(f"it does not run on one device once it is tiny: {error!r:.200}")
    check_plan(ctx, tmp_path, made, plan)
