"""What `--run-path` runs: the file as `__main__`, wrapped in torch's `@record`."""

import multiprocessing
import runpy
import sys


def main() -> None:
    from torch.distributed.elastic.multiprocessing.errors import record

    start_method, *sys.argv = sys.argv[1:]
    multiprocessing.set_start_method(start_method, force=True)
    record(runpy.run_path)(sys.argv[0], run_name="__main__")
