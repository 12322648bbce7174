"""`safelaunch-ctl`, a command of its own so that `safelaunch` can keep torchrun's grammar."""
