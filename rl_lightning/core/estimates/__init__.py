"""How good a policy is, as far as logged episodes can tell."""
