"""The only code that runs inside the user's process. It never imports torch first."""
