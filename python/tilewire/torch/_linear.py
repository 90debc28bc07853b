"""Linear layers whose weights are split over a team."""

from __future__ import annotations

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilewire._language.teams import WORLD
from tilewire.comm import CommError, Team, World, _team
from tilewire.comm._groups import group_of
from tilewire.ops._joint_call import team_or_world
from tilewire.torch import _optimizer_state
from tilewire.torch._linear_operator import INPUTS, OUTPUTS, parallel_linear
from tilewire.torch._registration import group_named, numbers_of
from tilewire.torch._shard import Shard
from tilewire.torch._whole_layer import weight_and_bias


def _source_of(name: str) -> str:
    """The tensor that a parameter or buffer goes into, as `weight_mask` does into `weight`."""
    return name.removeprefix("parametrizations.").partition(".")[0].partition("_")[0]


def _team_of(name: str, world_pes: list[int]) -> Team:
    """This PE's oldest team of those members, which is the same one on all of them."""
    world = team_or_world(name, WORLD)
    for team in _team.by_number.copy().values():
        if team.world is world and list(team._members) == world_pes:
            return team
    raise CommError(f"{name}: split off the team of PEs {world_pes} before loading its layer")


def _place_in(name: str, team: Any) -> tuple[int, int, str]:
    """This PE's number, the team's size, and its device."""
    if group_of(name, team) is not None:
        return team.rank(), team.size(), "cuda" if torch.cuda.is_available() else "cpu"
    members = team_or_world(name, team)
    return members.my_pe, members.n_pes, members.device


def _label_shards(layer: _ParallelLinear, state: Any, prefix: str, _metadata: Any) -> None:
    for name, own in layer._sharded().items():
        if (key := prefix + name) in state and state[key] is not own:  # With `keep_vars` it is.
            state[key] = layer._shard.labelled(state[key])


class _ParallelLinear(torch.nn.Module):
    _axis: ClassVar[int]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        sequence_parallel: bool = False,
        team: Any = WORLD,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        self.in_features, self.out_features = in_features, out_features
        self.sequence_parallel, self._team = sequence_parallel, group_of(name, team) or team
        self._shard = Shard(self._axis, *_place_in(name, self._team))
        shape, count = [out_features, in_features], self._shard.count
        if shape[self._axis] % count:
            raise ValueError(
                f"{name}: {shape[self._axis]} features cannot be split over {count} PEs"
            )
        shape[self._axis] //= count
        self.weight = torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(self.weight.new_empty(shape[0])) if bias else None
        self.reset_parameters()
        self.register_state_dict_post_hook(_label_shards)
        _optimizer_state.watch(self)

    def reset_parameters(self) -> None:
        """Draws the weight as the whole `torch.nn.Linear` would, and zeroes the bias."""
        # PEs that seed torch alike must still start with different parts of the weight.
        seed = int(torch.randint(1 << 62, (), device="cpu")) + self._shard.index
        random, bound = torch.Generator().manual_seed(seed), max(self.in_features, 1) ** -0.5
        with torch.no_grad():
            if not self.weight.is_meta:
                drawn = torch.empty(self.weight.shape, device="cpu")
                self.weight.copy_(drawn.uniform_(-bound, bound, generator=random))
            if self.bias is not None:
                self.bias.zero_()

    @classmethod
    def from_linear(cls, linear: Any, *, sequence_parallel: bool = False, team: Any = WORLD) -> Any:
        """A copy of this PE's part of a `torch.nn.Linear` that every PE holds.

        Of a pruned or parametrised layer it takes the values that the layer uses in eval mode.
        It refuses a layer with any other tensor, hook or `forward`.
        """
        weight, bias = weight_and_bias(f"{cls.__name__}.from_linear", linear)
        options = {"sequence_parallel": sequence_parallel, "team": team, "device": "meta"}
        layer = cls(linear.in_features, linear.out_features, bias is not None, **options)
        layer.weight = torch.nn.Parameter(layer._shard.of(weight), weight.requires_grad)
        if bias is not None:
            part = layer._shard.of(bias) if cls._axis == OUTPUTS else bias.detach().clone()
            layer.bias = torch.nn.Parameter(part, bias.requires_grad)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 1 and not self.sequence_parallel:
            return self.forward(x[None])[0]
        name = type(self).__name__
        if not torch.compiler.is_compiling():  # It would compile once for each PE.
            self._check_shard(*_place_in(name, self._team)[:2])
        options = self._axis, self.sequence_parallel, *numbers_of(name, self._team)
        return parallel_linear(x, self.weight.T, self.bias, *options)

    def _check_shard(self, index: int, count: int) -> None:
        shard = self._shard
        if (shard.index, shard.count) != (index, count):
            raise CommError(
                f"{type(self).__name__}: this layer holds shard {shard.index} of {shard.count}, "
                f"but member {index} of {count} has called it"
            )

    def _sharded(self) -> dict[str, Tensor]:
        """The parameters and buffers that differ from member to member."""
        named = *self.named_parameters(), *self.named_buffers()
        return {name: x for name, x in named if self._axis == OUTPUTS or _source_of(name) != "bias"}

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        errors = rest[-1]
        for name, own in self._sharded().items():
            if isinstance(stored := state.get(key := prefix + name), Tensor):
                try:
                    state[key] = self._shard.unlabelled(stored, own)
                except ValueError as error:
                    errors.append(f'"{key}" cannot be loaded: {error}.')
                    state[key] = own
        super()._load_from_state_dict(state, prefix, *rest)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        replica = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self._team)] = self._team
        # The base class leaves out what `compile()` has bound to this module.
        replica.__setstate__(copy.deepcopy(torch.nn.Module.__getstate__(self), memo))
        return replica

    def __getstate__(self) -> Any:
        if group_of(type(self).__name__, self._team) is not None:
            return super().__getstate__() | {"_team": self._team.group_name}
        is_world = self._team is WORLD or isinstance(self._team, World)
        return super().__getstate__() | {"_team": WORLD if is_world else list(self._team._members)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self._team, list):
            self._team = _team_of(type(self).__name__, self._team)
        elif isinstance(self._team, str):
            self._team = group_named(self._team)
        _optimizer_state.watch(self)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, sequence_parallel={self.sequence_parallel}"
        )


class ColumnParallelLinear(_ParallelLinear):
    """Each PE computes its part of the output features, from all of the input.

    With `sequence_parallel`, each PE brings its part of the input's first axis.
    """

    _axis = OUTPUTS


class RowParallelLinear(_ParallelLinear):
    """Each PE brings its part of the input features, and gets all of the output.

    With `sequence_parallel`, it gets its part of the output's first axis.
    """

    _axis = INPUTS
