"""Tests and measures fsdpc on an offline host with a GPU. docs/gpu-bundle.md says how."""
