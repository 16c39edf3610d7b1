"""What developers run: the builds of the wheel and the GPU bundle, and generated documentation."""
