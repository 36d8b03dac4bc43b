import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parcheck.layouts.strides import strided_like


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(2, 5), min_size=1, max_size=3))
    view = torch.arange(float(torch.Size(shape).numel())).view(shape)
    view = view[tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)]
    if draw(st.booleans()):
        view = view.expand(3, *view.shape)
    if draw(st.booleans()) and view.size(-1) > 2:
        view = view.unfold(-1, 2, 1)
    return view.permute(draw(st.permutations(range(view.dim()))))


@settings(derandomize=True, deadline=None)
@given(views())
def test_a_whole_tensor_keeps_everything(view):
    copy = strided_like(view, view)
    assert copy.equal(view)
    assert copy.storage_offset() == view.storage_offset()
    assert all(
        n == 1 or a == b for n, a, b in zip(view.shape, copy.stride(), view.stride(), strict=True)
    )
    assert copy.untyped_storage().data_ptr() != view.untyped_storage().data_ptr()


@settings(derandomize=True, deadline=None)
@given(views(), st.data())
def test_any_values_fit_in_any_shard(view, data):
    dim = data.draw(st.integers(0, view.dim() - 1))
    shard = view.chunk(2, dim)[-1]
    for values in shard, torch.arange(float(shard.numel())).view(shard.shape):
        assert strided_like(values, view).equal(values)
    assert strided_like(shard, view.contiguous()).is_contiguous()
