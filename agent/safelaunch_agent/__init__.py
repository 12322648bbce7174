"""What runs on each node. Private: the public surface is the `safelaunch` command."""
