"""The `fsdpc` program."""
