"""What torch keeps beside a tensor's memory, and a launch must respect."""

import pytest

import tilewire as ct

torch = pytest.importorskip("torch")


@ct.kernel
def double(x, outputs):
    single, listed = outputs
    tile = 2 * ct.load(x, 0, 4)
    ct.store(single, 0, tile)
    ct.store(listed[0], 0, tile)


def test_a_launch_bumps_the_version_of_what_it_writes():
    x, single, item = (torch.ones(8) for _ in range(3))
    for launches in 1, 2:
        ct.launch(None, (1,), double, (x, (single[:4], [item])))
        assert [tensor._version for tensor in (x, single, item)] == [0, launches, launches]


def test_backward_refuses_a_saved_tensor_that_a_launch_overwrote():
    weight, x = torch.ones(4, requires_grad=True), torch.full((4,), 5.0)
    loss = (weight * x).sum()
    ct.launch(None, (1,), double, (torch.ones(4), (x, [torch.ones(4)])))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_inference_tensor_has_no_version_and_is_written():
    with torch.inference_mode():
        out = torch.zeros(4)
    ct.launch(None, (1,), double, (torch.ones(4), (out, [torch.zeros(4)])))
    assert out.tolist() == [2] * 4


def test_a_lazily_negated_view_is_refused():
    negated = torch.full((4,), 1j).conj().imag
    outputs = torch.zeros(4), [torch.zeros(4)]
    with pytest.raises(ValueError, match=r'"x" of double.*resolve_neg'):
        ct.launch(None, (1,), double, (negated, outputs))
    ct.launch(None, (1,), double, (negated.resolve_neg(), outputs))
    assert outputs[0].tolist() == [-2] * 4


def test_a_view_of_a_tensor_with_no_memory_is_refused():
    view = torch._efficientzerotensor(8)[4:]
    with pytest.raises(ValueError, match="no memory"):
        ct.launch(None, (1,), double, (view, (torch.zeros(4), [torch.zeros(4)])))
