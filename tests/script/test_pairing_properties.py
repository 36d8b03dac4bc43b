"""Whatever way a model is spread over ranks, pairing must put it together again."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parcheck.core.pairing import Holding
from parcheck.engines.base import Placed
from parcheck.judge.case import Subject
from parcheck.layouts import Grid, Packed, Shard, Striped, Zigzag
from parcheck.results import Kind
from parcheck.script.mesh import MeshAxis
from parcheck.script.pairing.weights import WeightPairs
from parcheck.script.recording import Habit, Microbatch, RecordedStep, ScriptRecording
from parcheck.script.step import Recordings
from parcheck.script.store import Store

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def recording(store, weights, **fields):
    state = {name: store.shard(Placed.whole(values)) for name, values in weights.items()}
    return ScriptRecording(
        steps=[RecordedStep([Microbatch()], gradients=state)],
        states=[state, state],
        holdings={name: Holding(tuple(each.shape), name) for name, each in weights.items()},
        **fields,
    )


def puts_together(pairs, guess, weights):
    runs = pairs.applied(guess)
    found = (runs.state(Subject(Kind.WEIGHT, name), 0) for name in weights)
    return all(
        len(each.versions()) == 1 and each.full().equal(weights[each.subject.of]) for each in found
    )


LAYOUTS = st.sampled_from(
    [Shard(0), Shard(1), Packed(0, 3), Packed(0, 2), Packed(0, (12, 6, 6)), Zigzag(0), Striped(1)]
)


@quick
@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 3), LAYOUTS, st.randoms()
)
def test_stages_and_shards_are_found_by_their_values(tmp_path_factory, layers, tp, layout, random):
    store, stages = Store(tmp_path_factory.mktemp("store"), 1 << 30), len(layers)
    generator = torch.Generator().manual_seed(random.getrandbits(30))
    full = [
        torch.randn(72 if layout == Packed(0, 3) else 24, 12, generator=generator)
        for _ in range(sum(layers))
    ]
    weights = {f"layers.{at}.weight": each for at, each in enumerate(full)}
    order, ranks = random.sample(range(stages), stages), []  # the first stage is on any rank
    for stage in order:
        own = full[sum(layers[:stage]) :][: layers[stage]]
        for peer in range(tp):
            placement = layout.placement(own[0].shape, Grid.of(tp=tp), peer)
            ranks.append(
                recording(
                    store,
                    {f"layers.{at}.weight": placement.take(each) for at, each in enumerate(own)},
                    axes=[MeshAxis(1, tp)],
                    models={"": float(stage)},
                    neighbours={at * tp + peer for at in range(stages)} if stages > 1 else set(),
                    habits={Habit.RELAYS},
                )
            )
    pairs = WeightPairs(Recordings(ranks, recording(store, weights), store))
    assert puts_together(pairs, {}, weights)
    assert not pairs.open_kinds


@quick
@given(st.integers(2, 3), st.integers(1, 3), st.booleans(), LAYOUTS)
def test_the_true_layout_is_among_the_guesses(tmp_path_factory, world, each, by_turns, layout):
    store, generator = Store(tmp_path_factory.mktemp("store"), 1 << 30), torch.Generator()

    def model():
        experts = {f"experts.{at}.weight": (4, 4) for at in range(world * each)}
        shapes = {"qkv.weight": (72 if layout == Packed(0, 3) else 24, 12)} | experts
        return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}

    weights, ranks = model(), []
    for rank in range(world):
        placement = layout.placement(weights["qkv.weight"].shape, Grid.of(tp=world), rank)
        own = {"qkv.weight": placement.take(weights["qkv.weight"])}
        for at in range(each):
            number = at * world + rank if by_turns else rank * each + at
            own[f"experts.{at}.weight"] = weights[f"experts.{number}.weight"]
        ranks.append(recording(store, own))
    pairs = WeightPairs(Recordings(ranks, recording(store, model()), store))
    guesses = [{}]
    for name, kind in pairs.open_kinds.items():
        guesses = [{**guess, name: option} for guess in guesses for option in range(kind.options)]
    assert any(puts_together(pairs, guess, weights) for guess in guesses)
