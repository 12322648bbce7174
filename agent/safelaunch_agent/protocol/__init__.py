"""Messages and state machines. Pure: no I/O, no clock, no threads."""
