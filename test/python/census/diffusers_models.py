"""A sample of diffusers' denoisers and autoencoders, each at a tiny size."""

import functools

import diffusers
import torch
from torch.nn import functional as F

from . import text
from .subject import Subject, Workload
from .text import SAMPLES
from .weights import perturbed

CHANNELS = 4
SIDE = 8
PROMPT_LENGTH = 5
WIDTH = 16
IMAGE = (CHANNELS, SIDE, SIDE)
VIDEO = (CHANNELS, 2, SIDE, SIDE)

BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
UNET = {**BLOCKS, "sample_size": SIDE, "in_channels": CHANNELS, "out_channels": CHANNELS}
CONDITIONAL_UNET = {
    **UNET,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "cross_attention_dim": WIDTH,
    "attention_head_dim": 2,
}
DIT = {"in_channels": CHANNELS, "out_channels": CHANNELS, "num_layers": 2}
DIT |= {"num_attention_heads": 2, "attention_head_dim": WIDTH // 2}


def _normal(*shape):
    return torch.randn(SAMPLES, *shape)


def _prompt(variant, masked=False):
    mask = {"encoder_attention_mask": text.padding_mask(variant, PROMPT_LENGTH)} if masked else {}
    return {"encoder_hidden_states": _normal(PROMPT_LENGTH, WIDTH), **mask}


def _denoise(model, batch, **constants):
    conditions = {key: value for key, value in batch.items() if key not in ("noisy", "target")}
    return F.mse_loss(model(batch["noisy"], **conditions, **constants).sample, batch["target"])


def _denoise_sdxl(model, batch):
    added = {key: batch[key] for key in ("text_embeds", "time_ids")}
    return _denoise(model, {key: value for key, value in batch.items() if key not in added}, added_cond_kwargs=added)


def _denoise_flux(model, batch):
    """Flux takes one table of positions for all samples."""
    positions = torch.cartesian_prod(torch.arange(1), torch.arange(2), torch.arange(3)).float()
    return _denoise(model, batch, img_ids=positions, txt_ids=torch.zeros(PROMPT_LENGTH, 3))


def _denoiser(class_name, arguments, shape, draw_conditions, loss_fn=_denoise):
    def batch(variant):
        timestep = torch.randint(1000, (SAMPLES,))
        # Flux's time runs from 0 to 1.
        timestep = timestep / 1000 if loss_fn is _denoise_flux else timestep
        return {"noisy": _normal(*shape), "target": _normal(*shape), "timestep": timestep, **draw_conditions(variant)}

    model = getattr(diffusers, class_name)(**arguments)
    for module in model.modules():
        # DiT's dropping of class labels has no argument.
        if hasattr(module, "dropout_prob"):
            module.dropout_prob = 0.0
    return Workload(perturbed(model), batch, loss_fn)


def _reconstruct(model, batch):
    """The batch brings the posterior's noise, so that runs compare."""
    posterior = model.encode(batch["images"]).latent_dist
    decoded = model.decode(posterior.mean + posterior.std * batch["noise"]).sample
    return F.mse_loss(decoded, batch["images"]) + 1e-3 * posterior.kl().mean()


def _vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    model = diffusers.AutoencoderKL(**BLOCKS, **blocks, latent_channels=CHANNELS)
    return Workload(
        perturbed(model), lambda _: {"images": _normal(3, SIDE, SIDE), "noise": _normal(CHANNELS, 4, 4)}, _reconstruct
    )


# Name -> the arguments of `_denoiser`.
DENOISERS = {
    "unet": (
        "UNet2DModel",
        {
            **UNET,
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        IMAGE,
        lambda _: {},
    ),
    "stable_diffusion": ("UNet2DConditionModel", CONDITIONAL_UNET, IMAGE, _prompt),
    "sdxl": (
        "UNet2DConditionModel",
        CONDITIONAL_UNET
        | {"use_linear_projection": True, "addition_embed_type": "text_time", "addition_time_embed_dim": 4}
        | {"projection_class_embeddings_input_dim": WIDTH + 6 * 4},
        IMAGE,
        lambda variant: {**_prompt(variant), "text_embeds": _normal(WIDTH), "time_ids": _normal(6)},
        _denoise_sdxl,
    ),
    "dit": (
        "DiTTransformer2DModel",
        {**DIT, "sample_size": SIDE, "num_embeds_ada_norm": text.CLASSES},
        IMAGE,
        lambda _: {"class_labels": text.classes()},
    ),
    "pixart": (
        "PixArtTransformer2DModel",
        {**DIT, "sample_size": SIDE, "cross_attention_dim": WIDTH, "caption_channels": WIDTH},
        IMAGE,
        functools.partial(_prompt, masked=True),
    ),
    "sd3": (
        "SD3Transformer2DModel",
        {**DIT, "sample_size": SIDE, "pos_embed_max_size": SIDE}
        | dict.fromkeys(("joint_attention_dim", "caption_projection_dim", "pooled_projection_dim"), WIDTH),
        IMAGE,
        lambda variant: {**_prompt(variant), "pooled_projections": _normal(WIDTH)},
    ),
    "flux": (
        "FluxTransformer2DModel",
        {**DIT, "num_layers": 1, "num_single_layers": 1, "axes_dims_rope": (2, 2, 4)}
        | dict.fromkeys(("joint_attention_dim", "pooled_projection_dim"), WIDTH),
        (6, CHANNELS),
        lambda variant: {**_prompt(variant), "pooled_projections": _normal(WIDTH)},
        _denoise_flux,
    ),
    "sana": (
        "SanaTransformer2DModel",
        {**DIT, "sample_size": SIDE, "num_cross_attention_heads": 2, "cross_attention_head_dim": WIDTH // 2}
        | {"cross_attention_dim": WIDTH, "caption_channels": WIDTH},
        IMAGE,
        functools.partial(_prompt, masked=True),
    ),
    "wan": (
        "WanTransformer3DModel",
        {**DIT, "attention_head_dim": 12, "text_dim": WIDTH, "freq_dim": WIDTH, "ffn_dim": 32, "rope_max_seq_len": 8},
        VIDEO,
        _prompt,
    ),
    "cogvideox": (
        "CogVideoXTransformer3DModel",
        {**DIT, "time_embed_dim": WIDTH, "text_embed_dim": WIDTH, "max_text_seq_length": PROMPT_LENGTH}
        | {"sample_width": SIDE, "sample_height": SIDE, "sample_frames": 5},
        (2, *IMAGE),
        _prompt,
    ),
}


def subjects(kind):
    # Importing one model imports what all of them share, which the forked children then have.
    diffusers.UNet2DConditionModel  # noqa: B018
    denoisers = [Subject(kind, name, functools.partial(_denoiser, *entry)) for name, entry in DENOISERS.items()]
    return [*denoisers, Subject(kind, "vae", _vae)]
