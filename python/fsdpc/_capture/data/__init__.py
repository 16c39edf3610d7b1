"""What a step does by the values of its tensors: sizes, checks, branches, and code that only Python can run."""
