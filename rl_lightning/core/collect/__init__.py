"""From environments to transitions and finished episodes."""
