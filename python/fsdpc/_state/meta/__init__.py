"""Gives values to a model that was built on the meta device, without ever holding it whole."""
