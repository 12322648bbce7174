"""For a store that the guard forks."""

from torch._C import _distributed_c10d

TCPStore = _distributed_c10d.TCPStore
