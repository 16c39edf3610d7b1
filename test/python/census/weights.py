"""Starting weights under which every gradient shows."""

import torch


def perturbed(model):
    """Returns the model in training mode. A gate or a head that started at 0 would hide the gradients behind it."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                # Some models leave a parameter uninitialised until a checkpoint fills it.
                parameter.masked_fill_(~(parameter.abs() < 1e4), 0).add_(torch.randn_like(parameter), alpha=0.05)
    return model.train()
