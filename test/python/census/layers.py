"""Cuts a configuration down to the fewest layers that still include each type of layer."""

import re

LAYERS = 2
MAXIMUM_LAYERS = 4
MAIN_COUNTS = ("num_hidden_layers", "num_layers", "n_layers", "n_layer", "depth", "layers")
OTHER_COUNTS = re.compile(r"(.*_)?(en|de)coder_(num_)?(hidden_)?layers|.*num_hidden_layers|num_blocks")
# These lists have an entry for each stage.
STAGE_DEPTHS = ("depths", "depth", "block_sizes", "num_block_repeats", "stage_num_blocks", "n_attn_blocks")
# These lists hold the indices of the layers that have some property.
INDEX_LISTS = re.compile(
    r"full_attn_idxs|fullatt_block_indexes|global_attn_indexes|cross_attention_layers|hybrid_layer_ids|moe_layers"
    r"|mlp_only_layers|deepstack_visual_indexes|intermediate_layers_indices|index_layers"
    r"|attn_layer_indices|rope_scaling_layers"
)
# These integers say that every so many layers one is of another type.
PERIODS = re.compile(
    r".*_every_n_layers|_?sliding_window_pattern|no_rope_layer_interval|.*_sparse_step|.*_layer_period"
)


def _is_list(value):
    return isinstance(value, list | tuple)


def layer_overrides(config):
    """Layer index -> the attributes in which that layer differs from the configuration."""
    return getattr(vars(config).get("_heterogeneity_spec"), "per_layer_overrides", {})


def _keep_each_type(config, count):
    """Rewrites whatever describes single layers, and returns the new number of layers."""
    values = vars(config)
    indices = {name: value for name, value in values.items() if _is_list(value) and INDEX_LISTS.fullmatch(name)}
    patterns = {
        name: value
        for name, value in values.items()
        if _is_list(value) and len(value) == count > LAYERS and name not in indices
    }
    kept, seen = [], set()
    for layer in range(count):
        traits = {(name, str(value[layer])) for name, value in patterns.items()}
        traits |= {(name, layer in value) for name, value in indices.items()}
        if traits - seen and len(kept) < MAXIMUM_LAYERS:
            kept.append(layer)
            seen |= traits
    spare = [layer for layer in range(count) if layer not in kept]
    kept = sorted(kept + spare[: max(LAYERS - len(kept), 0)])
    for name, value in patterns.items():
        values[name] = type(value)(value[layer] for layer in kept)
    for name, value in indices.items():
        values[name] = type(value)(new for new, layer in enumerate(kept) if layer in value)
    overrides = layer_overrides(config)
    moved = {new: overrides[layer] for new, layer in enumerate(kept) if layer in overrides}
    overrides.clear()
    overrides.update(moved)
    return len(kept)


def shrink_layers(config):
    values = vars(config)
    main = next((name for name in MAIN_COUNTS if type(values.get(name)) is int), None)
    if main:
        values[main] = _keep_each_type(config, values[main])
    elif _is_list(values.get("layers_block_type")):
        _keep_each_type(config, len(values["layers_block_type"]))
    for name, value in values.items():
        if type(value) is int and name != main and (OTHER_COUNTS.fullmatch(name) or PERIODS.fullmatch(name)):
            values[name] = min(value, LAYERS)
        elif name in STAGE_DEPTHS and _is_list(value):
            # A stage's second block may differ from its first, as by a shifted window, so one stage keeps two.
            values[name] = type(value)(min(depth, 2 if stage == 1 else 1) for stage, depth in enumerate(value))
