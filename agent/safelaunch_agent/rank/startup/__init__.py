"""Starts our part in a Python, and keeps it out of the script's imports."""
