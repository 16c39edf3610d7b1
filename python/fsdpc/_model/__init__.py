"""What a model consists of: its tensors, their keys and its adapters."""
