"""Shrinks a transformers configuration in place, by the names of its attributes."""

import inspect
import re
from pathlib import Path

import transformers as hf

from .layers import layer_overrides, shrink_layers

WIDTH = 32
HEADS = 2
HEAD_WIDTH = WIDTH // HEADS
VOCABULARY = 128
# Ordinary tokens lie in this range, and special ones outside it.
ORDINARY_TOKENS = range(8, 24)
# These stand in for placeholders that a default configuration leaves out.
IMAGE_TOKEN, VIDEO_TOKEN, AUDIO_TOKEN = 7, 4, 6
PATCH = 4
IMAGE = 4 * PATCH
# A model with stages halves its feature map up to five times.
STAGED_IMAGE = 64
MEL_BINS = 16
FRAMES = 32

# The first pattern that matches a whole name gives the maximum of an integer, or of each integer in a list.
MAXIMA = {
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD_WIDTH // 2,
    r".*head_(dim|size)|d_kv|d_head|dim_head|kv_channels|mamba_d_head|mamba_headdim": HEAD_WIDTH,
    r"(.*_)?(n|num)_(.*_)?heads?(_per_layer)?|(.*_)?attention_heads|resampler_heads|heads_per_ngram": HEADS,
    r"(.*_)?vocab_size(_per_layer_input|_base)?|.*_vocab|codebook_size|num_embeddings": VOCABULARY,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|zero_expert_num|n_group|num_expert_group": 2,
    r"topk_group|n_groups|mamba_n_groups|first_k_dense_replace|num_dense_layers|(mamba_)?expand": 1,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r".*intermediate_(size|dim)(_mlp)?|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|n_inner|mlp_dim": 48,
    r"feed_forward_size|moe_hidden_size|share_expert_dim": 48,
    r".*_rank|hc_lowrank|conv_dim|tdnn_dim|subsampling_conv_channels": 16,
    r"num_mel_bins|feature_size|input_feat_per_channel": MEL_BINS,
    r".*hidden_(size|dim)s?(_global|_per_layer_input)?|.*(embed|emb|embedding)_(dims?|size)|d_model|n_embd|dim": WIDTH,
    r".*(proj|projection|output|input|in|out|codevector|codebook)_(dims?|size)|d_latents|lru_width": WIDTH,
    r".*_channels|.*_units|num_filters": WIDTH,
    r"(ssm_)?state_size|mamba_d_state|num_conv_pos_embeddings|num_query_tokens|resampler_n_latents": 4,
    r"num_conv_pos_embedding_groups|hc_sinkhorn_iters|hc_mult|hc_count|resampler_depth|num_adapter_layers": 2,
    # Windows and chunks are shorter than the sequences, so that they have an effect.
    r"sliding_window(_size)?|attention_chunk_size|(mamba_)?chunk_size|attention_window(_size)?|local_attention": 4,
    r"mm_tokens_per_image|latent_query_num|num_codebooks|num_quantizers": 4,
    r"max_image_size|min_image_size|max_img_size": 2 * IMAGE,
    r"max_source_positions": FRAMES // 2,
    r"index_topk|conv_pos_kernel_size": 5,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_(en|de)coder_position_embeddings": 256,
}
RANDOMNESS = re.compile(r".*(drop|jitter|noise).*|mask_(time|feature)_prob|stochastic_depth.*")
SPECIAL_TOKEN = re.compile(r".*(token_ids?|token_index|_id|_index)")


def configurations_in(config):
    yield config
    for value in list(vars(config).values()):
        if isinstance(value, hf.PreTrainedConfig):
            yield from configurations_in(value)


def _map_integers(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_map_integers(function, item) for item in value)
    return function(value) if type(value) is int else value


def _shrunk(name, value, special_tokens):
    if RANDOMNESS.fullmatch(name) and isinstance(value, float):
        return 0.0
    if RANDOMNESS.fullmatch(name) and isinstance(value, list | tuple):
        return type(value)(0.0 if isinstance(item, float) else item for item in value)
    if name == "apply_spec_augment":
        return False
    if SPECIAL_TOKEN.fullmatch(name) and "layer" not in name and "ignore" not in name:

        def remap(token):
            if token < ORDINARY_TOKENS.start:
                return token
            return special_tokens.setdefault(token, ORDINARY_TOKENS.stop + len(special_tokens))

        return _map_integers(remap, value)
    for pattern, maximum in MAXIMA.items():
        if re.fullmatch(pattern, name):
            return _map_integers(lambda size, maximum=maximum: min(size, maximum), value)
    return value


def has_stages(config):
    return any(isinstance(vars(config).get(name), list | tuple) for name in ("depths", "depth", "hidden_sizes"))


def _shrink_images(config):
    values = vars(config)
    if has_stages(config) or "patch_size" not in values:
        sizes = {"image_size": STAGED_IMAGE}
        if has_stages(config) and type(values.get("embed_dim")) is int:
            # This is the first stage's width, which each further stage doubles.
            sizes["embed_dim"] = WIDTH // 4
    else:
        sizes = {"image_size": IMAGE, "patch_size": PATCH, "num_position_embeddings": (IMAGE // PATCH) ** 2}
        sizes |= {"num_patches": (IMAGE // PATCH) ** 2, "pos_emb_height": 4, "pos_emb_width": 4}
    if "patch_size" in values:
        # A window's side is in pixels where patches are merged, and otherwise in patches.
        sizes["window_size"] = 2 * PATCH if "spatial_merge_size" in values else 2
    for name, maximum in sizes.items():
        if name in values:
            values[name] = _map_integers(lambda size, maximum=maximum: min(size, maximum), values[name])


def _source_of_model(config):
    path = Path(inspect.getfile(type(config)))
    return "".join(each.read_text() for each in path.parent.glob("modeling_*.py"))


def _shrink_rope(config):
    """Multimodal RoPE divides half of a head's rotary width among time, height and width."""
    parameters = vars(config).get("rope_parameters") or {}
    for own in [value for value in parameters.values() if isinstance(value, dict)] or [parameters]:
        fraction = 1.0 if own.get("partial_rotary_factor", 1.0) == 1.0 else 0.5
        for holder in (own, vars(config)):
            if holder.get("partial_rotary_factor"):
                holder["partial_rotary_factor"] = fraction
        if own and "mrope_section" in _source_of_model(config):
            own["mrope_section"] = [3, 3, 2] if fraction == 1.0 else [2, 1, 1]


def _shrink_values(values, special_tokens):
    grouped = values.get("num_key_value_heads") not in (None, values.get("num_attention_heads"))
    # With latent attention, `head_dim` is the width of the rotary part alone.
    latent = "qk_rope_head_dim" in values and values.get("head_dim") == values["qk_rope_head_dim"]
    values.update({name: _shrunk(name, value, special_tokens) for name, value in values.items()})
    if grouped:
        values["num_key_value_heads"] = 1
    if latent:
        values["head_dim"] = values["qk_rope_head_dim"]


def shrink(config):
    special_tokens = {}
    for each in configurations_in(config):
        # Writing to the dictionary skips the validators, which would see a half-shrunk configuration.
        values = vars(each)
        shrink_layers(each)
        _shrink_values(values, special_tokens)
        for overrides in layer_overrides(each).values():
            _shrink_values(overrides, special_tokens)
        values["dtype"] = None
        _shrink_images(each)
        _shrink_rope(each)
    return config
