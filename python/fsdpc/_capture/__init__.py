"""Turns a PyTorch model and its loss into the text of an unsharded fsdpc program."""
