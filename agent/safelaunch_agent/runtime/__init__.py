"""The event loop and its hands: sockets, processes, signals, logs and the store."""
