"""Autograd hears of what happens to a torch tensor through its registered view."""

import pytest

import tilewire as ct
from tilewire import ops

torch = pytest.importorskip("torch", reason="needs PyTorch")


@ct.kernel
def copy(source, target):
    ct.store(target, 0, ct.load(source, 0, 4))


WRITES = {
    "out": lambda x: ops.all_reduce(torch.ones(4), out=x),
    "launch": lambda x: ct.launch(None, (1,), copy, (torch.ones(4), x)),
    "copy_from": lambda x: x.copy_from(2.0),
}
VIEWS = {
    "whole": lambda _, x: x,
    "view": lambda _, x: x.reshape(1, 4).T[:, 0],
    "registered again": lambda team, x: team.register(x),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_backward_refuses_a_saved_tensor_that_was_overwritten(write, view):
    def main(world):
        saved = torch.zeros(4)
        loss = (torch.ones(4, requires_grad=True) * saved).sum()
        write(view(world, world.register(saved)))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    ct.comm.run(main, 2, "cpu")


def test_reading_keeps_the_version():
    def main(world):
        view = world.register(tensor := torch.ones(4))
        ct.launch(None, (1,), copy, (view, torch.zeros(4)))
        return ops.all_reduce(view).numpy().tolist(), tensor._version

    assert ct.comm.run(main, 2, "cpu") == [([2] * 4, 0)] * 2


def test_an_operation_does_not_cut_the_graph():
    def main(world):
        view = world.register(torch.ones(4, requires_grad=True))
        with pytest.raises(RuntimeError, match="x requires grad"):
            ops.all_reduce(view[:2])
        with pytest.raises(RuntimeError, match="out requires grad"):
            ops.all_reduce(torch.ones(4), out=view)
        with torch.no_grad():
            return ops.all_reduce(view).numpy().tolist()

    assert ct.comm.run(main, 2, "cpu") == [[2] * 4] * 2
