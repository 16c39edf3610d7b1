"""Runs the compiler, and keeps the programs that it makes."""
