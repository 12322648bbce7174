"""Stands in for torch in jobs whose ranks never import it. See `without_torch` in harness.py."""
