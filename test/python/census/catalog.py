"""All subjects of the census."""

import importlib

_MODULES = {"timm": "timm_models", "diffusers": "diffusers_models"}


def subjects_of(kind):
    """It imports only the library that has this kind."""
    return importlib.import_module(f".{_MODULES.get(kind, 'transformers_models')}", __package__).subjects(kind)
