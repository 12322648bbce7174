"""From the script's last line to the process's exit. Start at `sequence.py`."""
