"""How the parallel layers are made, copied and stored."""

import copy
import io

import launchers
import pytest
from folders import JOBS, ROOT

import tilewire as ct

torch = pytest.importorskip("torch", reason="needs PyTorch")
tt = pytest.importorskip("tilewire.torch")
prune = pytest.importorskip("torch.nn.utils.prune")
utils = torch.nn.utils
KINDS = {tt.ColumnParallelLinear: 0, tt.RowParallelLinear: 1}
STORED = ROOT / "tests" / "stored"


def pruned(linear):
    return prune.l1_unstructured(prune.l1_unstructured(linear, "weight", 0.5), "bias", 0.5)


def through_a_file(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "change",
    [
        pruned,
        utils.weight_norm,
        utils.spectral_norm,
        utils.parametrizations.weight_norm,
        utils.parametrizations.spectral_norm,
        utils.parametrizations.orthogonal,
    ],
)
def test_from_linear_takes_the_values_that_the_layer_uses(change):
    torch.manual_seed(0)
    whole, x = change(torch.nn.Linear(4, 6)), torch.randn(3, 4)
    for parameter in whole.parameters():  # As a step of training, after the last forward pass.
        parameter.data.mul_(torch.rand_like(parameter) + 1)

    def main(world):
        with torch.no_grad():
            column, row = (kind.from_linear(whole) for kind in KINDS)
        assert all(p.requires_grad for layer in (column, row) for p in layer.parameters())
        return column(x), row(x.chunk(2, 1)[world.my_pe])

    columns, rows = zip(*ct.comm.run(main, 2, "cpu"))
    torch.testing.assert_close([torch.cat(columns, 1), *rows], [whole.eval()(x)] * 3)


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


EXTRAS = {
    "adapter.weight": lambda x: x.add_module("adapter", torch.nn.Linear(4, 4)),
    "weight_scale": lambda x: x.register_parameter("weight_scale", torch.nn.Parameter(x.bias)),
    "weight_mask": lambda x: x.register_buffer("weight_mask", torch.eye(4)),
    "own forward": lambda x: setattr(x, "__class__", Doubled),
    "layer's own forward": lambda x: setattr(x, "forward", torch.relu),
    "hook <lambda>": lambda x: x.register_forward_hook(lambda _, args, y: 2 * y),
    "the hook": lambda x: x.register_forward_pre_hook(lambda _, args: 2 * args[0]),
}


@pytest.mark.parametrize("lost", EXTRAS)
def test_from_linear_loses_nothing(lost):
    EXTRAS[lost](whole := torch.nn.Linear(4, 4))
    with ct.comm.init("cpu"), pytest.raises(ValueError, match=f"would lose .*{lost}"):
        tt.RowParallelLinear.from_linear(whole)


def test_from_linear_takes_a_subclass_that_computes_the_same():
    whole, x = torch.nn.MultiheadAttention(4, 2).out_proj, torch.ones(4)
    assert type(whole) is not torch.nn.Linear
    with ct.comm.init("cpu"):
        torch.testing.assert_close(tt.RowParallelLinear.from_linear(whole)(x), whole(x))


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_from_the_meta_device_can_be_reset(kind):
    def main(world):
        with torch.device("meta"):
            layer = kind(64, 32)
        layer.to_empty(device="cpu")
        for parameter in layer.parameters():
            parameter.data.fill_(torch.nan)
        return layer

    layers = ct.comm.run(main, 2, "cpu")
    for layer in layers:
        torch.manual_seed(0)
        layer.reset_parameters()
        assert 0.12 < layer.weight.abs().max() <= 64**-0.5 and not layer.bias.any()
    assert not torch.equal(layers[0].weight, layers[1].weight)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: through_a_file(x, False)])
def test_a_copy_has_the_same_team_and_weights_of_its_own(duplicate):
    def main(world):
        for team in world, *world.split_2d(2):
            layer, x = tt.RowParallelLinear(4, 3, team=team), torch.ones(4 // team.n_pes)
            twin, expected = duplicate(layer), layer(x)
            layer.weight.data.zero_()
            assert torch.equal(twin(x), expected)

    ct.comm.run(main, 4, "cpu")


def test_another_members_layer_is_refused():
    layers = ct.comm.run(lambda _: tt.ColumnParallelLinear(4, 4), 2, "cpu")
    with pytest.raises(ct.comm.CommError, match="holds shard 0 of 2, but member 1 of 2"):
        ct.comm.run(lambda _: layers[0](torch.ones(4)), 2, "cpu")


def two_layers():
    return torch.nn.Sequential(tt.ColumnParallelLinear(4, 6), tt.RowParallelLinear(6, 4))


def trained(_world):
    model = two_layers()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def test_a_state_dict_loads_only_where_it_was_saved():
    pairs = ct.comm.run(trained, 2, "cpu")
    saved = [through_a_file([each.state_dict() for each in pair]) for pair in pairs]

    def main(world):
        pair, mine, other = trained(world), saved[world.my_pe], saved[1 - world.my_pe]
        for each, right, wrong in zip(pair, mine, other):
            with pytest.raises((RuntimeError, ValueError), match="it is shard . of 2 along axis 0"):
                each.load_state_dict(wrong)
            each.load_state_dict(right)
        torch.testing.assert_close(pair[0].state_dict(), mine[0])
        torch.testing.assert_close(pair[1].state_dict()["state"], mine[1]["state"])

        new = torch.optim.Adam(pair[0].parameters())
        with pytest.raises(ValueError, match=r"optimizer's state .* is wrong"):
            new.load_state_dict(other[1])

    ct.comm.run(main, 2, "cpu")


def test_the_whole_layers_state_dict_is_split():
    whole, x = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 4)), torch.ones(4)

    def main(world):
        model = two_layers()
        model.load_state_dict(whole.state_dict())
        return model(x)

    torch.testing.assert_close(ct.comm.run(main, 2, "cpu"), [whole(x)] * 2)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_state_dicts_load(version):
    stored = torch.load(STORED / f"parallel-layers-{version}.pt", weights_only=True)
    weights, x = torch.arange(24.0), torch.tensor([1.0, -2, 3, -1])

    def main(world):
        model = two_layers()
        model.load_state_dict(stored[world.my_pe])
        return model(x)

    expected = weights.view(4, 6) @ (weights.view(6, 4) @ x - weights[:6]) - weights[:4]
    torch.testing.assert_close(ct.comm.run(main, 2, "cpu"), [expected] * 2)


def test_distributed_checkpoints_keep_every_shard(tmp_path):
    ending = launchers.torchrun([JOBS / "checkpoints.py", tmp_path])
    assert (ending.status, ending.output.count("kept every shard")) == (0, 4), ending.output
