"""Follows what the script sets up in torch: its store, its process group and its graphs."""
