"""The general agents, a file each."""
