"""An optimizer's settings, as both sides of a comparison show them."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

GroupSettings = Mapping[str, bool | float | list[float]]

# The rate has a schedule, and the others choose among kernels that give the same step.
_OTHERS = {"lr", "initial_lr", "foreach", "fused", "capturable", "differentiable", "step"}


def settings_of(group: Mapping[str, object]) -> GroupSettings:
    """Pick the numbers and switches of one of an optimizer's `param_groups`."""
    found: dict[str, bool | float | list[float]] = {}
    for key in sorted(group.keys() - _OTHERS):
        value = group[key]
        if isinstance(value, bool):
            found[key] = value
        elif isinstance(value, int | float):
            found[key] = float(value)
        elif isinstance(value, tuple | list) and value and set(map(type, value)) <= {int, float}:
            found[key] = list(map(float, value))
    return found


def settings_by_name(optimizer: object, named: Mapping[str, Tensor]) -> dict[str, GroupSettings]:
    """Find each parameter's settings. Where copies are stepped, only a single group tells them."""
    groups = list(getattr(optimizer, "param_groups", ()))
    settings = list(map(settings_of, groups))
    by_id = {
        id(each): own
        for group, own in zip(groups, settings, strict=True)
        for each in group.get("params", ())
    }
    common = settings[0] if len(settings) == 1 else {}
    return {name: by_id.get(id(tensor), common) for name, tensor in named.items()}
