"""Communication between processing elements (PEs): the host's side and the kernel's."""

from tilewire._errors import CommError, CommTimeoutError, DeadlockError, PeerFailedError
from tilewire._language.comm import all_reduce, epoch, get, my_pe, n_pes, peer, put, signal, wait
from tilewire.comm._array import SymmetricArray
from tilewire.comm._run import run
from tilewire.comm._world import World

__all__ = [
    "CommError",
    "CommTimeoutError",
    "DeadlockError",
    "PeerFailedError",
    "SymmetricArray",
    "World",
    "all_reduce",
    "epoch",
    "get",
    "my_pe",
    "n_pes",
    "peer",
    "put",
    "run",
    "signal",
    "wait",
]
