"""Runs the model's Python against a log of an earlier run's calls, so that those need not be traced again.

The code reaches a graph only through the torch functions that it calls. If it makes the logged calls, on like tensors,
then tracing them would give the logged graph, whatever Python state has led to them. That serves for a block that does
what an earlier one did, and for a whole step that does what it did in an earlier process.
"""
