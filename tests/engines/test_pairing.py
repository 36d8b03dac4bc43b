from collections import OrderedDict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from parcheck.core.pairing import Pairing, holdings_of
from parcheck.engines import weight_of
from parcheck.engines.names import named_modules, unwrapped
from parcheck.engines.optimizers import settings_by_name

NAMES = "abcde"
ties = st.lists(st.integers(0, 3), min_size=len(NAMES), max_size=len(NAMES))


def holdings(tensor_of_each_name, size=4):
    tensors = [nn.Parameter(torch.zeros(size)) for _ in NAMES]
    pairs = zip(NAMES, tensor_of_each_name, strict=True)
    return holdings_of({name: weight_of(tensors[at]) for name, at in pairs if at is not None})


@settings(derandomize=True, deadline=None)
@given(ties, ties)
def test_ties_are_reported_exactly_where_the_two_sides_differ(oracle, ranks):
    pairing = Pairing(holdings(oracle), [holdings(ranks)] * 2)
    pairs = [(a, b) for a in range(len(NAMES)) for b in range(a)]
    only_ranks = any(ranks[a] == ranks[b] and oracle[a] != oracle[b] for a, b in pairs)
    only_oracle = any(ranks[a] != ranks[b] and oracle[a] == oracle[b] for a, b in pairs)
    assert bool(pairing.tied) == only_ranks
    assert only_ranks or bool(pairing.untied) == only_oracle
    # Every tensor of either side is compared under some name.
    listed = [NAMES.index(name) for name in pairing.names]
    assert {ranks[at] for at in listed} == set(ranks)
    assert {oracle[at] for at in listed} == set(oracle)
    assert not pairing.missing and not pairing.extra


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 1, None]), min_size=len(NAMES), max_size=len(NAMES)))
def test_stages_hold_the_model_together(stage_of_each_name):
    stages = [
        holdings([at if own == stage else None for at, own in enumerate(stage_of_each_name)])
        for stage in (0, 1)
    ]
    pairing = Pairing(holdings(range(len(NAMES))), stages)
    lost = [name for name, stage in zip(NAMES, stage_of_each_name, strict=True) if stage is None]
    assert pairing.missing == lost and sorted(pairing.names + lost) == list(NAMES)


def test_a_plain_shard_is_unplaced():
    whole, half = holdings(range(5)), holdings(range(5), size=2)
    assert Pairing(whole, [half, half]).is_unplaced("a")
    assert not Pairing(whole, [whole, whole]).is_unplaced("a")


def modules(**children):
    return nn.Sequential(OrderedDict(children))


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (lambda: modules(module=modules(fc=nn.Linear(1, 1))), {"", "fc"}),
        (lambda: modules(fc=checkpoint_wrapper(nn.Linear(1, 1))), {"", "fc"}),
        (lambda: modules(_fsdp_wrapped_module=modules(fc=nn.Linear(1, 1))), {"", "fc"}),
        (
            lambda: modules(fc=nn.Linear(1, 1), module=modules(fc=nn.Linear(1, 1))),
            {"", "fc", "module", "module.fc"},
        ),
    ],
    ids=["a wrapper by hand", "checkpointing", "FSDP", "a real submodule"],
)
def test_only_a_wrapper_loses_its_level_of_a_name(model, names):
    assert {name for name, _ in named_modules(model())} == names


def test_tests_and_scripts_know_the_same_wrappers():
    assert unwrapped("_fsdp_wrapped_module._orig_mod.fc._forward_module.weight") == "fc.weight"


def test_each_parameter_has_its_groups_settings():
    a, b, copy = (nn.Parameter(torch.zeros(1)) for _ in range(3))
    groups = [{"params": [a], "weight_decay": 0}, {"params": [b], "betas": (0.8, 0.9)}]
    found = settings_by_name(torch.optim.AdamW(groups), {"a": a, "b": b, "master": copy})
    assert (found["a"]["weight_decay"], found["b"]["betas"], found["master"]) == (0, [0.8, 0.9], {})
    assert "lr" not in found["a"]
