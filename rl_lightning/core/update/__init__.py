"""From a loss to a change of weights."""
