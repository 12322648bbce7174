"""What a rank runs when the entry point is a function."""

from safelaunch.torch_api import function

function.run_in_rank()
