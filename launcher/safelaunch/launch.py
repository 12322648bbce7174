"""`python -m safelaunch.launch` stands in for `python -m torch.distributed.launch`."""

from functools import partial

import safelaunch.main

main = partial(safelaunch.main.main, legacy=True)

if __name__ == "__main__":
    main()
