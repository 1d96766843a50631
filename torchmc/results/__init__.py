"""What a run returns, and the ways to read, export and save it."""
