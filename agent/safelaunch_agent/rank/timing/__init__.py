"""Where the rank's time goes: its steps, and samples of its stack."""
