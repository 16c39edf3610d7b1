"""A sample of timm's families, each at a tiny size."""

import functools

import timm
import torch
from torch.nn import functional as F

from . import text
from .subject import Subject, Workload
from .weights import perturbed

PLAIN = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
WINDOWED = {
    "img_size": 32,
    "embed_dim": 8,
    "depths": (2, 1),
    "num_heads": (1, 2),
    "window_size": 4,
    "drop_path_rate": 0,
}
DEPTHS = (1, 1, 1, 1)
WIDTHS = (8, 16, 16, 32)

# Family -> one of its models or its class, and the arguments that shrink it. `img_size` is 64 by default.
FAMILIES = {
    "beit": ("beit_base_patch16_224", PLAIN),
    "byobnet": ("test_byobnet", {}),
    "cait": ("cait_xxs24_224", PLAIN),
    "convmixer": ("ConvMixer", {"dim": 16, "depth": 2, "kernel_size": 3}),
    "convnextv2": ("convnextv2_atto", {"depths": DEPTHS, "dims": WIDTHS}),
    "davit": ("davit_tiny", {"depths": (1, 1), "embed_dims": (16, 32), "num_heads": (1, 2)}),
    "deit": ("deit_tiny_distilled_patch16_224", PLAIN),
    "densenet": ("densenet121", {"growth_rate": 4, "block_config": (2, 2)}),
    "edgenext": ("edgenext_xx_small", {"depths": (1, 2, 1, 1), "dims": WIDTHS, "global_block_counts": (0, 1, 0, 1)}),
    "efficientnet": ("test_efficientnet", {}),
    "eva": ("eva02_tiny_patch14_224", PLAIN),
    "focalnet": ("FocalNet", {"depths": (1, 1), "embed_dim": 8, "focal_levels": (2, 2), "drop_path_rate": 0}),
    "mlp_mixer": ("MlpMixer", {"img_size": 16, "patch_size": 4, "num_blocks": 2, "embed_dim": 16}),
    "hiera": ("hiera_tiny_224", {"img_size": (64, 64), "embed_dim": 8, "stages": DEPTHS}),
    "inception_next": ("inception_next_atto", {"depths": DEPTHS, "dims": WIDTHS}),
    "mambaout": ("test_mambaout", {"depths": DEPTHS, "dims": WIDTHS}),
    "maxvit": ("maxvit_pico_rw_256", {"img_size": 64, "depths": (1, 1), "embed_dim": (32, 32)}),
    "mobilenetv3": ("mobilenetv3_small_050", {}),
    "nfnet": ("test_nfnet", {}),
    "metaformer": ("MetaFormer", {"depths": DEPTHS, "dims": WIDTHS}),
    "pvt_v2": ("pvt_v2_b0", {"depths": (1, 1), "embed_dims": (8, 16), "num_heads": (1, 2)}),
    "regnet": ("regnety_002", {}),
    "resnet": ("test_resnet", {}),
    "swin": ("swin_tiny_patch4_window7_224", WINDOWED),
    "swinv2": ("swinv2_tiny_window8_256", WINDOWED),
    "vit": ("vit_tiny_patch16_224", PLAIN),
    "xcit": ("xcit_nano_12_p8_224", {"img_size": 32, "embed_dim": 16, "depth": 2, "num_heads": 2}),
}


def _classify(model, batch):
    return F.cross_entropy(model(batch["images"]), batch["labels"])


def _workload(name, arguments):
    create = functools.partial(timm.create_model, name) if timm.is_model(name) else getattr(timm.models, name)
    model = create(num_classes=text.CLASSES, **arguments)
    size = arguments.get("img_size", 64)
    shape = (text.SAMPLES, 3, *(size if isinstance(size, tuple) else (size, size)))
    return Workload(perturbed(model), lambda _: {"images": torch.randn(shape), "labels": text.classes()}, _classify)


def subjects(kind):
    return [Subject(kind, family, functools.partial(_workload, *entry)) for family, entry in FAMILIES.items()]
