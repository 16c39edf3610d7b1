"""What the generic shrinking gets wrong, by the `model_type` of a configuration or of a sub-configuration.

Many entries only fill a gap in the defaults, which a checkpoint's configuration would fill.
"""

from .shrink import HEAD_WIDTH, IMAGE, MEL_BINS, PATCH, STAGED_IMAGE, VOCABULARY, WIDTH
from .text import LENGTH

HYBRID = ["linear_attention", "full_attention"]
EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48}
ONE_TILE = {"image_grid_pinpoints": [[IMAGE, IMAGE]]}
TINY_CONVNET = {"architecture": "test_convnext", "model_args": {"dims": (8, 8, 16, WIDTH)}, "image_size": STAGED_IMAGE}
VQ_GAN = {"channel_multiplier": (1, 1, 1), "num_res_blocks": 1, "resolution": IMAGE}
IMAGE_CODES = {f"IMGIMG{''.join(chr(ord('A') + int(digit)) for digit in str(code))}Z": 64 + code for code in range(8)}

# These arguments go to the configuration's constructor, before shrinking.
ARGUMENTS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "deepseek_ocr2": {"text_config": {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}},
    "gemma4": {"vision_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "hrm_text": {"num_hidden_layers": 1, "H_cycles": 1, "L_cycles": 2},
}
ARGUMENTS["cohere_compass"] = {"text_config": ARGUMENTS["cohere_compass_text"]}

# These attributes are set after shrinking. A dot leads into a sub-configuration.
_GROUPS = {
    # Language models.
    "bamba": {"attn_layer_indices": [1]},
    "blt": {
        "use_cache": False,
        "encoder_hash_byte_group_size": [3, 4],
        "global_config.encoder_cross_output_size": 2 * WIDTH,
    },
    "dbrx": {"attn_config.rope_theta": 1e4, "attn_config.clip_qkv": 8.0, "ffn_config.hidden_size": WIDTH},
    "deepseek_v2 deepseek_ocr2_text": {"num_experts_per_tok": 2},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}},
    "diffusion_gemma_text": EXPERTS,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "mask_token_id": 4},
    "falcon_h1": {"mamba_d_ssm": WIDTH, "mamba_d_head": HEAD_WIDTH},
    "gemma3n_text": {
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 1,
        "altup_num_inputs": 2,
    },
    "granitemoehybrid": {"layer_types": HYBRID},
    "hrm_text": {"num_hidden_layers": 3},
    "hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text ministral": {"head_dim": HEAD_WIDTH},
    "jamba": {"attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mobilebert": {"intra_bottleneck_size": WIDTH, "num_feedforward_networks": 2},
    "nemotron": {"num_key_value_heads": 1},
    "perceiver": {
        "num_latents": 4,
        "num_self_attends_per_block": 2,
        "max_position_embeddings": LENGTH,
        "image_size": 8,
    },
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD_WIDTH,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": (8, WIDTH - 8), "axial_pos_shape": (2, LENGTH // 2), "hash_seed": 0},
    "step3p5": {"sliding_window": 4},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "layers_block_type": ["hybrid", "hybrid"],
        "attention_hidden_size": 2 * WIDTH,
        "attention_head_dim": WIDTH,
    },
    "zamba2": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": WIDTH},
    # Image-text-to-text.
    "apertus1p5": {"image_token_offset": 64, "audio_config.num_filters": 2},
    "apertus1p5_vision_tokenizer": VQ_GAN | {"codebook_size": 8, "spatial_scale_factor": 4},
    "aria": {"projector_patch_to_query_dict": {(IMAGE // PATCH) ** 2: 4}, "max_value_projector_patch_to_query_dict": 4},
    "chameleon": {"vocabulary_map": {"<image>": 7, **IMAGE_CODES}},
    "chameleon_vqgan": VQ_GAN | {"num_embeddings": 8},
    "emu3": {
        "vocabulary_map": {"<image>": 7, "<|extra_200|>": 6, **{f"<|visual token {n:06}|>": 64 + n for n in range(8)}}
    },
    "emu3_vqgan": VQ_GAN | {"codebook_size": 8},
    "gemma3n": {"vision_soft_tokens_per_image": 4, "audio_soft_tokens_per_image": 4},
    "gemma3n_audio": {
        "vocab_offset": 96,
        "vocab_size": 32,
        "input_feat_size": MEL_BINS,
        "sscp_conv_channel_size": (4, 4),
    },
    "gemma3n_vision": TINY_CONVNET | {"vocab_offset": 64, "vocab_size": 32},
    "gemma4_vision gemma4_unified_vision": {"pooling_kernel_size": 2},
    "granite4_vision": ONE_TILE
    | {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [0, 0, 1, 1]},
    "granite_docling_vision": {"scale_factor": 2},
    "janus_vqgan": VQ_GAN,
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "llava_next llava_next_video llava_onevision": ONE_TILE,
    "minicpmv4_6 minicpmv4_7 minicpm_ocr": {"insert_layer_id": 0, "vision_config.insert_layer_id": 0},
    "minimax_m3_vl": {"merged_hidden_size": 4 * WIDTH},
    "mllama_vision_model": {"vision_output_dim": 2 * WIDTH, "num_global_layers": 1, "max_num_tiles": 2},
    "molmo2_adapter molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "muse_glimmer muse_spark": {"out_hidden_size": 4 * WIDTH},
    "perception_lm": {
        "vision_config.architecture": "vit_pe_core_tiny_patch16_384",
        "vision_config.model_args": {"embed_dim": WIDTH, "depth": 2, "num_heads": 2, "img_size": STAGED_IMAGE},
    },
    "qwen2_5_omni_thinker qwen3_omni_moe_thinker": {"vision_start_token_id": 5},
    "radio": {"patch_dim": 3 * PATCH * PATCH, "video_patch_dim": 6 * PATCH * PATCH},
    "timm_wrapper": TINY_CONVNET,
    "vipllava": {"vision_feature_layers": [-1, -2]},
    # Speech.
    "audio-spectrogram-transformer": {"max_length": 32, "frequency_stride": 3, "time_stride": 3},
    "fun_asr_nano_encoder": {"num_stacked_frames": 2, "num_timestamp_prediction_layers": 1},
    "glmasr_encoder voxtral_encoder": {"intermediate_size": 4 * WIDTH},
    "granite_speech_encoder granite_speech_plus_encoder granite_speech5_encoder": {"context_size": 8},
    "mimi": {"upsample_groups": WIDTH, "num_filters": 2, "vector_quantization_hidden_dimension": WIDTH},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "vibevoice_acoustic_tokenizer vibevoice_acoustic_tokenizer_encoder": {
        "num_filters": 2,
        "downsampling_ratios": (2, 2),
        "depths": (1, 1, 1),
        "vae_std": 0.0,
    },
    "wav2vec2-bert wav2vec2-conformer": {"vocab_size": VOCABULARY},
    # Vision.
    "bit": {"num_groups": 2},
    "cvt": {"depth": (1, 2, 3)},
    "efficientnet": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "initializer_range": 0.5},
    "levit": {"down_ops": [["Subsample", 16, 2, 4, 2, 2]] * 2},
    "mobilenet_v1 mobilenet_v2": {"depth_multiplier": 0.125, "finegrained_output": False},
    "mobilevit": {"image_size": STAGED_IMAGE},
    "mobilevitv2": {"image_size": STAGED_IMAGE, "width_multiplier": 0.25},
}
ATTRIBUTES = {model_type: attributes for names, attributes in _GROUPS.items() for model_type in names.split()}
