"""What one node makes of its own ranks: when to look at them, and what a look shows."""
