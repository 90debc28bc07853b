"""Communication between processing elements (PEs): the host's side and the kernel's."""

from tilewire._errors import (
    CommError,
    CommTimeoutError,
    DeadlockError,
    PeerFailedError,
    RaceError,
    UnreachableError,
)
from tilewire._language.channels import Counters, Gathered, Queue, ScatteredSum, transfers
from tilewire._language.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    arrive,
    await_arrivals,
    barrier,
    broadcast,
    pe_rows,
    reduce_scatter,
)
from tilewire._language.comm import (
    copy,
    epoch,
    fence,
    flush,
    get,
    multicast,
    my_pe,
    n_pes,
    peer,
    put,
    quiet,
    signal,
    test,
    wait,
    wait_any,
)
from tilewire._language.flag_sets import test_all, test_some, wait_all, wait_some
from tilewire._language.whole_arrays import copy_array, get_array, put_array
from tilewire.comm import _nvshmem_job  # noqa: F401  # for its exit handler
from tilewire.comm._array import SymmetricArray
from tilewire.comm._init import init
from tilewire.comm._link import Link
from tilewire.comm._run import run
from tilewire.comm._team import Team
from tilewire.comm._world import World

__all__ = [
    "CommError",
    "CommTimeoutError",
    "Counters",
    "DeadlockError",
    "Gathered",
    "Link",
    "PeerFailedError",
    "Queue",
    "RaceError",
    "ScatteredSum",
    "SymmetricArray",
    "Team",
    "UnreachableError",
    "World",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "arrive",
    "await_arrivals",
    "barrier",
    "broadcast",
    "copy",
    "copy_array",
    "epoch",
    "fence",
    "flush",
    "get",
    "get_array",
    "init",
    "multicast",
    "my_pe",
    "n_pes",
    "pe_rows",
    "peer",
    "put",
    "put_array",
    "quiet",
    "reduce_scatter",
    "run",
    "signal",
    "test",
    "test_all",
    "test_some",
    "transfers",
    "wait",
    "wait_all",
    "wait_any",
    "wait_some",
]
