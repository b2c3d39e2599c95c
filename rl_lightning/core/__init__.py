"""What all agents share: collection, updates, evaluation, logs and checkpoints."""
