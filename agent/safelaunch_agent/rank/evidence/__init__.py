"""Finds out where this rank stands and what it waits for, without disturbing it."""
