"""Checkpoints: the file, and how an agent is written to one and read from one."""
