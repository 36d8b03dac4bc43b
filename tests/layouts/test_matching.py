import pytest
import torch

from parcheck.layouts.matching import Sought, covered, locate, paste, rows_of


def zigzag(x):
    a, b, c, d = x.chunk(4, 1)
    return [torch.cat([a, d], 1), torch.cat([b, c], 1)]


def dispatched(x):
    rows = rows_of(x)[torch.randperm(x.numel() // x.shape[-1])]
    return rows.split([7, 30, len(rows) - 37])


CUTS = {
    "whole": lambda x: [x],
    "batch": lambda x: x.chunk(3),
    "uneven": lambda x: x.split([1, 3, 2]),
    "sequence": lambda x: x.chunk(2, 1),
    "columns": lambda x: x.chunk(4, 2),
    "uneven columns": lambda x: x.chunk(5, 2),
    "batch and columns": lambda x: [p for half in x.chunk(2) for p in half.chunk(2, 2)],
    "zigzag": zigzag,
    "striped": lambda x: [x[:, 0::2], x[:, 1::2]],
    "flattened": lambda x: rows_of(x).chunk(4),
    "sequence first": lambda x: x.transpose(0, 1).chunk(2),
    "dispatched": dispatched,
}


def rebuilt(whole, parts, payloads):
    pieces = list(map(Sought, parts))
    matches = locate(whole, pieces)
    assert covered(whole, pieces, matches).all()
    return paste(torch.zeros_like(rows_of(whole)), payloads, matches).view_as(whole), matches


@pytest.mark.parametrize("scale", [1, 1.1])
@pytest.mark.parametrize("cut", CUTS)
def test_rounded_pieces_are_put_back_among_strangers(cut, scale):
    torch.manual_seed(0)
    whole = torch.randn(6, 8, 96)
    own = list(CUTS[cut](whole))[::-1]
    strangers = [torch.randn_like(part) for part in own]
    parts = [(part * scale).bfloat16() for part in strangers + own]
    assert rebuilt(whole, parts, strangers + own)[0].equal(whole)


def test_order_places_pieces_that_are_alike():
    parts = [torch.ones(2, 8)] * 2
    found, matches = rebuilt(torch.ones(4, 8), parts, [torch.full((2, 8), n) for n in (1.0, 2.0)])
    assert found[:, 0].tolist() == [1, 1, 2, 2]
    assert all(match.ambiguous for match in matches)


def test_a_second_copy_is_a_replica():
    whole = torch.randn(4, 40)
    matches = locate(whole, [Sought(whole), Sought(whole.clone())])
    assert [(match.shard, match.replica) for match in matches] == [(0, False), (1, True)]


def test_a_similar_layer_loses_to_the_right_one():
    torch.manual_seed(0)
    whole = torch.randn(8, 40)
    later = whole + 0.01 * torch.randn_like(whole)
    parts = [whole[:4], later[:4], later[4:], whole[4:]]
    assert rebuilt(whole, parts, parts)[0].equal(whole)


def test_unrelated_values_are_not_found():
    torch.manual_seed(0)
    assert not locate(
        torch.randn(64, 40), [Sought(torch.randn(32, 40)), Sought(torch.randn(64, 20))]
    )
