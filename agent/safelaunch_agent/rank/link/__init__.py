"""The rank's side of the socket to its agent: heartbeats, orders and `stop_requested()`."""
