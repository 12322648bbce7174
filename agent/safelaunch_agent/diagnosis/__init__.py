"""From evidence to conclusions. Pure: no I/O, no clock, no threads."""
