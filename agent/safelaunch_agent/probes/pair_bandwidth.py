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

    `new_group` was rejected: every rank of the job would have to call it for every pair.
    """
    import torch
    import torch.distributed as dist

    on_gpu, backends = device.type == "cuda", vars(dist)
    backend = backends["ProcessGroupNCCL" if on_gpu else "ProcessGroupGloo"]
    group = backend(dist.PrefixStore(f"{key}/group", store), rank, size, timeout=timeout)

    def timed(data: Any) -> float:
        """The mean over the ranks, so that all decide alike."""
        began = time.perf_counter()
        group.allreduce([data]).wait()
        if on_gpu:
            torch.cuda.synchronize()
        seconds = torch.tensor([time.perf_counter() - began]).to(device)
        group.allreduce([seconds]).wait()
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
    if on_gpu:
        (getattr(group, "shutdown", None) or group._shutdown)()
    return max(figures)
