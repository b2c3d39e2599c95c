"""A run on the Trainer: its counters, rounds, signals, logs and progress bar."""
