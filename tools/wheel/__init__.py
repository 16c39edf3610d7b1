"""Builds the native part of the wheel. docs/install.md gives the design."""
