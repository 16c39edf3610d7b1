"""A trainer's weights and optimizer state: first values, state dicts and checkpoints."""
