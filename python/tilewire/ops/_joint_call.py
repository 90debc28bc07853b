"""The host's side of an operation that the members of a team call together."""

from __future__ import annotations

from collections.abc import Hashable

import tilewire as ct
from tilewire import _core
from tilewire._core import Array
from tilewire._language.teams import WORLD
from tilewire.comm import CommError, Team, _world
from tilewire.comm._channels import ChannelMaker, checksum
from tilewire.ops._call import Call
from tilewire.ops._tiles import Shape
from tilewire.ops._torch_tensors import keep_backward_on_this_thread

# The workspaces that all of a team's operations share. A launch with two channels takes both.
DATA, SECOND = "ops", "ops, second"
ZEROS = "ops, zeros"


def team_or_world(name: str, team: object) -> Team:
    """What `team=` means to the operation `name`."""
    if team is WORLD:
        if (world := _world.implied()) is None:
            raise CommError(
                f"{name}: only a PE can call this, inside comm.run or after comm.init; "
                "or pass team="
            )
        return world
    if team is None:
        raise TypeError(
            f"{name}: team is None, as on a PE outside the team; leave it out to mean the world"
        )
    if not isinstance(team, Team):
        raise TypeError(
            f"{name}: team must be a team of ct.comm, a ProcessGroup or a DeviceMesh, "
            f"not {type(team).__name__}"
        )
    return team


class JointCall(Call):
    def __init__(self, name: str, team: object) -> None:
        super().__init__(name)
        self.team = team_or_world(name, team)
        self.team._own()  # Another PE must not touch the workspace.
        self.my_pe, self.n_pes = self.team.my_pe, self.team.n_pes
        self.signature = 0
        self._agreed: tuple[Hashable, ...] = ()

    def must_agree(self, *values: Hashable, name: str = "") -> None:
        """Names what must be equal on every member. The kernels compare `signature`.

        `name` stands for the operation's, where the members call different ones.
        """
        if self.gpu != (theirs := self.team.world._gpu):
            here, there = ("the host" if n is None else f"GPU {n}" for n in (self.gpu, theirs))
            self.refuse(f"the arrays are on {here}, but this PE is on {there}")
        if self.library == "torch":
            keep_backward_on_this_thread(self.team.world)
        self.signature, self._agreed = checksum(name or self.name, *values), values

    @property
    def workers(self) -> int:
        """On GPUs the fewest SMs that any PE has, so that the members choose their tiles alike."""
        world = self.team.world
        return world._shared.smallest_sm_count(world.my_pe) or super().workers

    @property
    def has_switch(self) -> bool:
        """Whether one `multimem` instruction can reach more than two members."""
        world = self.team.world
        return self.n_pes > 2 and world._shared.multicast_domain(world.my_pe) != str(world.my_pe)

    def member(self, name: str, value: object) -> int:
        if (pe := self.count(name, value)) >= self.n_pes:
            self.refuse(f"{name} is {pe}, but the members are 0 to {self.n_pes - 1}")
        return pe

    def share_of(self, name: str, array: Array) -> int:
        """How much of the first axis falls to each member."""
        if not array.shape or array.shape[0] % self.n_pes:
            self.refuse(
                f"the first axis of {name} must divide by the {self.n_pes} PEs, but its shape is "
                f"{array.shape}"
            )
        return array.shape[0] // self.n_pes

    def blocks(self, wanted: int, max_sms: int | None) -> int:
        if max_sms is not None:
            wanted = min(wanted, self.count("max_sms", max_sms, least=1))
        return max(wanted, 1)

    def buffers(self, *layouts: tuple[Shape, ct.DType]) -> list[Array]:
        """Symmetric arrays in the team's workspace, with any content."""
        return self.team._workspaces[DATA].buffers(layouts, self._allocate)

    def channels(self, name: str = DATA) -> ChannelMaker:
        """For a launch's one channel in that workspace. It compares `signature`."""
        return ChannelMaker(self.team, self.team._workspaces[name], self._allocate, self.signature)

    def counters(self, count: int) -> ct.comm.Counters:
        """They may join another channel in a launch."""
        return self.channels(SECOND).counters(count)

    def zeroed_words(self, count: int) -> Array:
        """For a kernel that holds a collective, and so runs alone, and that leaves them zero."""
        words = self.team._workspaces[ZEROS].state(1, count, self._allocate)
        return words._view(0, (count,), (1,))

    def _allocate(self, shape: Shape, dtype: ct.DType, zeroed: bool) -> Array:
        # Plans point into the workspace, and so may this call's earlier launches. Its old memory is
        # let go even if this call is refused.
        self.team._outdate_plans()
        self.forbid_replay()
        self.refuse_capture()
        # The members compare this text, and an error quotes it where one has not come.
        purpose = f" for ops.{self.name}, on whose sizes and options {self._agreed} all must agree"
        return self.team._allocate(shape, dtype, zeroed, purpose=purpose)

    def refuse_capture(self) -> None:
        """Before an allocation."""
        if self.gpu is not None and _core.is_capturing(self.gpu, self.stream):
            self.refuse(
                "its workspace must grow, which a CUDA graph cannot capture; make the same call "
                "once before the capture",
                CommError,
            )
