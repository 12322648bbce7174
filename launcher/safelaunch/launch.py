"""`python -m safelaunch.launch` stands in for `python -m torch.distributed.launch`."""

from safelaunch.main import main

if __name__ == "__main__":
    main(legacy=True)
