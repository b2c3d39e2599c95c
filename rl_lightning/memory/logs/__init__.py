"""Logs with a row for each step, from tables and from arrays, as the fields of `Demonstrations`."""
