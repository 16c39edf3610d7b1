"""Batches with images, in the forms that the image processors give."""

import functools
import itertools

import torch

from . import text
from .search import accepted, count_features, count_in_complaint, parameters_of, placeholder_token
from .shrink import IMAGE, IMAGE_TOKEN, PATCH, STAGED_IMAGE, configurations_in
from .text import SAMPLES

# A model that cannot say how many embeddings an image makes is tried with these numbers of placeholders.
COMMON_COUNTS = (4, 16, 1)


def _setting(config, name, default):
    """The vision tower's value comes before the whole model's."""
    tower = getattr(config, "vision_config", None) or config
    for each in (*configurations_in(tower), *configurations_in(config)):
        if value := getattr(each, name, None):
            return value[-1] if isinstance(value, list | tuple) else value
    return default


def classified(model, variant):
    size, channels = _setting(model.config, "image_size", STAGED_IMAGE), _setting(model.config, "num_channels", 3)
    # BatchNorm in a head would turn two samples into -1 and 1, and pass no gradient.
    return {"pixel_values": torch.randn(3, channels, size, size), "labels": text.classes(3)}


def _each(*row):
    return torch.tensor([row] * SAMPLES)


def image_inputs(model, oblong=False):
    """Yields functions that draw the image inputs of a batch, with one image for each sample.

    With `oblong`, a model that takes a grid of patches gets a first image of another shape, but of as many patches.
    """
    config, names = model.config, parameters_of(model.forward)
    size, patch = _setting(config, "image_size", IMAGE), _setting(config, "patch_size", PATCH)
    side, frames = IMAGE // PATCH, _setting(config, "temporal_patch_size", 1)
    patches, area = side * side, 3 * patch * patch

    grids = _each(side, side)
    if oblong:
        grids[0] = torch.tensor([side // 2, 2 * side])
    cells = torch.stack([torch.cartesian_prod(torch.arange(rows), torch.arange(columns)) for rows, columns in grids])

    def form(*shape, key="pixel_values", **others):
        return lambda: {key: torch.randn(shape), **accepted(model.forward, others)}

    if "image_grid_thw" in names:
        grid = {"image_grid_thw": torch.cat([_each(1), grids], 1), "image_merge_sizes": torch.full((SAMPLES,), 2)}
        for shape in ((frames * area,), (3, patch, patch), (area,), (2 * area,)):
            yield form(SAMPLES * patches, *shape, **grid)
        yield form(SAMPLES * 4, 2 * patch, 2 * patch, 3, **{**grid, "image_grid_thw": _each(1, 2, 2)})
    elif "image_grid_hw" in names:
        yield form(SAMPLES * patches, area, image_grid_hw=grids)
    elif "image_token_pooling" in names:
        # Each image is one crop, whose patches are pooled in squares of four.
        squares = torch.arange(patches).view(2, 2, 2, 2).transpose(1, 2).reshape(4, 4)
        yield form(
            *(SAMPLES, patches, area),
            image_token_pooling=squares.repeat(SAMPLES, 1),
            image_grids=_each(2, 2, 0, 0),
            image_num_crops=torch.ones(SAMPLES, dtype=torch.long),
            image_position_ids=torch.cat([torch.zeros_like(cells[..., :1]), cells], -1),
        )
    elif "image_position_ids" in names:
        for width in (area, area * _setting(config, "pooling_kernel_size", 1) ** 2):
            yield form(SAMPLES, patches, width, image_position_ids=cells.flip(-1))
    elif "spatial_shapes" in names:
        mask = torch.ones(SAMPLES, patches, dtype=torch.long)
        yield form(SAMPLES, patches, area, spatial_shapes=grids, pixel_attention_mask=mask)
    elif "target_sizes" in names:
        yield form(1, 3, patch, SAMPLES * patches * patch, target_sizes=grids.int())
    elif "flattened_patches" in names:
        # Each patch starts with its row and its column, counted from 1.
        width = _setting(config, "patch_embed_hidden_size", area)
        yield lambda: {"flattened_patches": torch.cat([cells + 1.0, torch.randn(SAMPLES, patches, width)], -1)}
    elif "aspect_ratio_ids" in names:
        tiles = _setting(config, "max_num_tiles", 1)
        mask = torch.ones(SAMPLES, 1, tiles, dtype=torch.long)
        yield form(SAMPLES, 1, tiles, 3, size, size, aspect_ratio_ids=_each(1), aspect_ratio_mask=mask)
    elif "image_patches" in names:
        yield form(SAMPLES, 4, area, key="image_patches")
    elif "high_res_pixel_values" in names:
        large = config.high_res_vision_config.image_size
        yield lambda: form(SAMPLES, 3, size, size)() | form(SAMPLES, 3, large, large, key="high_res_pixel_values")()
    elif {"pixel_values", "pixel_values_images"} & set(names):
        key = "pixel_values_images" if "pixel_values_images" in names else "pixel_values"
        sizes = {"image_sizes": _each(size, size)}
        if hasattr(config, "image_grid_pinpoints"):
            # The first tile is the whole image, scaled down.
            yield form(SAMPLES, 2, 3, size, size, **sizes)
        if "pixel_attention_mask" in names:
            yield form(SAMPLES, 1, 3, size, size, pixel_attention_mask=torch.ones(SAMPLES, 1, size, size).long())
            yield form(SAMPLES, 1, 3, size, size, pixel_attention_mask=_each(True))
        if "pixel_mask" in names:
            yield form(SAMPLES, 3, size, size, pixel_mask=torch.ones(SAMPLES, size, size).bool())
        if config.model_type.startswith(("mistral", "lighton", "emu3", "apertus")):
            yield form(SAMPLES, 3, size, size, **sizes)
        yield form(SAMPLES, 3, size, size, key=key)
        yield form(SAMPLES, 1, 3, size, size, key=key)
        yield form(SAMPLES, 4, 3, size, size, key=key)
        yield form(SAMPLES * 4, frames, patch, patch, 3, key=key)


def _boundary_token(config, side):
    names = (f"image_{side}_token_id", f"vision_{side}_token_id")
    return next((token for name in names if (token := getattr(config, name, None)) is not None), None)


def _prompted(model, draw_images, token, count, variant):
    names = parameters_of(model.forward)
    batch = text.with_placeholders(model, variant, token, [count] * SAMPLES)
    is_image = (batch["input_ids"] == token).long()
    for side, shift in (("start", -1), ("end", 1)):
        if (marker := _boundary_token(model.config, side)) is not None:
            batch["input_ids"][is_image.roll(shift, 1) > is_image] = marker
    after_image = is_image.cummax(1).values
    extras = {
        "mm_token_type_ids": is_image,
        "moe_mm_token_type_ids": is_image,
        "image_embeds_position_mask": is_image,
        # PaliGemma marks the answer, and Gemma 3 the image.
        "token_type_ids": (batch["labels"] != text.IGNORED).long() if "pali" in model.config.model_type else is_image,
        "qformer_input_ids": text.tokens(3),
        "qformer_attention_mask": torch.ones(SAMPLES, 3, dtype=torch.long),
        "image_attention_mask": after_image[..., None].bool(),
        "cross_attention_mask": after_image[..., None, None].repeat(
            1, 1, 1, _setting(model.config, "max_num_tiles", 1)
        ),
    }
    if model.config.is_encoder_decoder:
        batch["labels"] = text.targets(variant)
    return {**batch, **draw_images[variant](), **{key: value.clone() for key, value in extras.items() if key in names}}


def _captioned(model, draw_images, variant):
    """The image enters as a prefix or by cross-attention, without placeholders."""
    if "input_ids" not in parameters_of(model.forward):
        return {**draw_images[variant](), "labels": text.targets(variant)}
    return {
        **(text.translated if model.config.is_encoder_decoder else text.causal)(model, variant),
        **draw_images[variant](),
    }


def forms(model):
    """Yields the candidates for an image-text-to-text model's batches."""
    token = getattr(model.config, "image_patch_id", None) or placeholder_token(model.config, "image")
    if "video" in model.config.model_type and token is None:
        token = placeholder_token(model.config, "video")
    if token is None and {"image_embeds_position_mask", "image_attention_mask"} & set(parameters_of(model.forward)):
        token = IMAGE_TOKEN
    # Each pair draws the images of the two variants. Where an image's shape decides the number of its placeholders,
    # both variants need square images.
    pairs = [zip(image_inputs(model), image_inputs(model, oblong), strict=True) for oblong in (True, False)]
    for draw_images in itertools.chain(*pairs):
        if token is None:
            yield functools.partial(_captioned, model, draw_images)
            continue
        total = count_features(model, "get_image_features", draw_images[0]())
        total = total or count_in_complaint(model, _prompted(model, draw_images, token, 1, 0))
        for count in dict.fromkeys([total // SAMPLES, *COMMON_COUNTS] if total else COMMON_COUNTS):
            yield functools.partial(_prompted, model, draw_images, token, count)
