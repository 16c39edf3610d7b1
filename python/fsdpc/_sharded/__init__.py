"""What stands behind `fully_shard`: a model whose script owns the loop."""
