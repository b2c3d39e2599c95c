"""Demonstrations and experts, as agents use them."""
