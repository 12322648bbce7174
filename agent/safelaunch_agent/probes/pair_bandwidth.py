"""Times an all_reduce among the ranks of two nodes. It runs in the preflight's ranks."""

import datetime
import time
from typing import Any

FIRST_BYTES, MOST_ON_CPU, MOST_ON_GPU = 2**16, 2**25, 2**28
LONG_ENOUGH = 0.06  # seconds for a call, so that latency and a link's bursts do not count
CALLS = 3


def measure(
    store: Any, key: str, rank: int, size: int, device: Any, timeout: datetime.timedelta
) -> float:
    """The bus bandwidth of the fastest call, in bytes a second, as nccl-tests defines it.

    The pair is the default group meanwhile. `new_group` was rejected: every rank of the job would
    have to call it for every pair.
    """
    import torch
    import torch.distributed as dist

    on_gpu, own_keys = device.type == "cuda", dist.PrefixStore(f"{key}/group", store)
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store=own_keys, rank=rank, world_size=size, timeout=timeout)

    def timed(data: Any) -> float:
        """The mean over the ranks, so that all decide alike."""
        began = time.perf_counter()
        dist.all_reduce(data)
        if on_gpu:
            torch.cuda.synchronize()
        seconds = torch.tensor([time.perf_counter() - began]).to(device)
        dist.all_reduce(seconds)
        return float(seconds.item()) / size

    def zeros(count: int) -> Any:
        return torch.zeros(count // 4, dtype=torch.float32, device=device)

    timed(zeros(FIRST_BYTES))  # it connects
    count, most, figures = FIRST_BYTES, MOST_ON_GPU if on_gpu else MOST_ON_CPU, list[float]()
    data = zeros(count)
    while len(figures) < CALLS:
        if (seconds := timed(data)) >= LONG_ENOUGH or count == most:
            figures.append(2 * (size - 1) / size * count / seconds)
        else:  # the longer ones so far were held up
            count = min(count * min(int(1.3 * LONG_ENOUGH / seconds) + 1, 8), most)
            data, figures = zeros(count), []
    dist.destroy_process_group()
    return max(figures)
