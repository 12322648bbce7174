"""A bad set-up or a bad link, from the facts that each node has told."""
