"""The binding of the runtime."""
