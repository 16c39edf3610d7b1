"""What scripts call: `Trainer` and `export`."""
