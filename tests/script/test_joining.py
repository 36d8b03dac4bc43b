import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from parcheck.errors import CannotTell
from parcheck.script.batches.joining import Joiner


def collate(rows, side, pad, ignored):
    def padded(rows, value):
        return pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)

    return {
        "ids": padded(rows, pad),
        "mask": padded([torch.ones_like(row) for row in rows], 0),
        "is_padding": padded([row < 0 for row in rows], True),
        "flat labels": padded(rows, ignored).flatten(),
        "classes": torch.stack([row[0] for row in rows]),
    }


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("pad", "ignored"), [(0, -100), (99, -1), (1, 0)])
def test_joined_batches_are_what_the_script_would_collate(side, pad, ignored):
    rows = [torch.arange(2, 2 + length) for length in (3, 6, 9, 4, 2, 7)]
    batches = [collate(rows[at : at + 2], side, pad, ignored) for at in (0, 2, 4)]
    (joined,) = Joiner(batches).rebatch(batches, 1)
    torch.testing.assert_close(joined, collate(rows, side, pad, ignored))


def test_rows_are_dealt_evenly_or_not_at_all():
    batches = [{"x": torch.arange(3)}, {"x": torch.arange(3, 6)}]
    dealt = Joiner(batches).rebatch(batches, 3)
    assert [batch["x"].tolist() for batch in dealt] == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(CannotTell, match="6 samples"):
        Joiner(batches).rebatch(batches, 4)


def test_images_of_other_sizes_are_refused():
    batches = [{"x": torch.ones(2, 3, size, size)} for size in (4, 5)]
    with pytest.raises(CannotTell, match="only the second dimension"):
        Joiner(batches).rebatch(batches, 1)


def test_padding_to_a_multiple_is_not_taken_for_padding_on_the_left():
    masks = [torch.tensor([[1, 1, 0, 0], [1, 1, 1, 0]]), torch.tensor([[1, 0], [1, 0]])]
    batches = [{"mask": mask} for mask in masks]
    (joined,) = Joiner(batches).rebatch(batches, 1)
    assert joined["mask"][2:].tolist() == [[1, 0, 0, 0]] * 2
