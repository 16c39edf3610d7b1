"""A census of the installed model libraries: each model type, shrunk, trains for one step beside PyTorch.

Run `python -m census --help` in test/python.
"""
