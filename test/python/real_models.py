"""Unmodified models that see images, hear speech, denoise or route tokens, and batches as their collators give them."""

import diffusers
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from models import VOCABULARY, Case
from zoo import DECODER, MAIN, SIZES, build, padded

IMAGE_TOKEN, VIDEO_TOKEN, VISION_START, LENGTH = 97, 98, 99, 40
TEXT = {**DECODER, "num_hidden_layers": 1}


def llava():
    vision = {**SIZES, "model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    config = hf.LlavaConfig(
        vision_config=vision,
        text_config={**TEXT, "model_type": "llama"},
        image_token_id=IMAGE_TOKEN,
        image_seq_length=4,
    )
    return hf.LlavaForConditionalGeneration(config)


def qwen_vl():
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 19, "num_heads": 2, "out_hidden_size": 28}
    vision |= {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]}
    rope = {"rope_type": "default", "mrope_section": [1, 3, 3], "rope_theta": 1e4}
    config = hf.Qwen2_5_VLConfig(
        vision_config=vision,
        text_config={**TEXT, "rope_parameters": rope},
        image_token_id=IMAGE_TOKEN,
        video_token_id=VIDEO_TOKEN,
        vision_start_token_id=VISION_START,
    )
    return hf.Qwen2_5_VLForConditionalGeneration(config)


def _prompts(tokens_of_images):
    """For each sample, the number of tokens of each of its images."""
    ids = torch.zeros(len(tokens_of_images), LENGTH, dtype=torch.long)
    for row, images in zip(ids, tokens_of_images, strict=True):
        parts = [part for count in images for part in (torch.randint(3, 90, (2,)), torch.full((count,), IMAGE_TOKEN))]
        text = torch.cat([*parts, torch.randint(3, 90, (int(torch.randint(3, 8, ())),))])
        row[: len(text)] = text
    labels = ids.masked_fill((ids == 0) | (ids == IMAGE_TOKEN), -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def llava_batch(images):
    """`images` has each sample's number of them. Without any, the batch has no key for them."""
    batch = _prompts([[4] * count for count in images])
    return batch | ({"pixel_values": torch.randn(sum(images), 3, 8, 8)} if sum(images) else {})


def qwen_batch(images):
    sizes = [(4, 4), (2, 6), (6, 6), (8, 2), (2, 2), (4, 10)]
    grids = [[(1, *sizes[torch.randint(len(sizes), ())]) for _ in range(count)] for count in images]
    batch = _prompts([[height * width // 4 for _, height, width in each] for each in grids])
    batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE_TOKEN).int()
    if not sum(images):
        return batch
    grid = torch.tensor([each for of_sample in grids for each in of_sample])
    return batch | {"pixel_values": torch.randn(int(grid.prod(1).sum()), 3 * 2 * 2 * 2), "image_grid_thw": grid}


def wav2vec2(**options):
    quiet = dict.fromkeys(("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout"), 0.0)
    sizes = {"conv_dim": (7, 9), "conv_stride": (3, 2), "conv_kernel": (5, 3), "num_conv_pos_embeddings": 4}
    config = {**SIZES, **quiet, **sizes, "num_conv_pos_embedding_groups": 2, "vocab_size": 11, "layerdrop": 0.0}
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**config | {"mask_time_prob": 0.0} | options))


def utterances(samples):
    heard = torch.arange(150) < torch.randint(90, 151, (samples, 1))
    labels = torch.randint(1, 11, (samples, 6)).masked_fill(torch.arange(6) >= torch.randint(1, 7, (samples, 1)), -100)
    return {"input_values": torch.randn(samples, 150) * heard, "attention_mask": heard.long(), "labels": labels}


def unet():
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=7,
        attention_head_dim=2,
        norm_num_groups=4,
    )


def dit():
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=6, num_layers=2, sample_size=8, num_embeds_ada_norm=5
    )
    # It drops class labels at random, and other labels than PyTorch would.
    for module in model.modules():
        if isinstance(module, diffusers.models.embeddings.LabelEmbedding):
            module.dropout_prob = 0
    return model


def latents(samples):
    clean, noise = torch.randn(2, samples, 4, 8, 8)
    conditions = {"text": torch.randn(samples, 3, 7), "classes": torch.randint(5, (samples,))}
    return {"clean": clean, "noise": noise, "timesteps": torch.randint(1000, (samples,)), **conditions}


SCHEDULER = diffusers.DDPMScheduler()


def denoise(model, batch):
    noisy = SCHEDULER.add_noise(batch["clean"], batch["noise"], batch["timesteps"])
    is_unet = isinstance(model, diffusers.UNet2DConditionModel)
    condition = {"encoder_hidden_states": batch["text"]} if is_unet else {"class_labels": batch["classes"]}
    return F.mse_loss(model(noisy, batch["timesteps"], **condition).sample, batch["noise"])


def sgd(model):
    """Some biases feed a norm, and so have a gradient of pure rounding, which Adam would blow up."""
    return torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=0.01)


MIXTRAL = {**DECODER, "num_local_experts": 5, "vocab_size": VOCABULARY, "experts_implementation": "eager"}
REAL = {
    "wav2vec2": Case(wav2vec2, utterances, make_optimizer=sgd),
    "wav2vec2_mean": Case(
        lambda: wav2vec2(ctc_loss_reduction="mean", do_stable_layer_norm=True), utterances, make_optimizer=sgd
    ),
    "unet": Case(unet, latents, denoise, sgd),
    "dit": Case(dit, latents, denoise),
    "expert_loop": Case(build("MixtralForCausalLM", **MIXTRAL), padded),
}
SYNC_RESNET = Case(
    lambda: nn.SyncBatchNorm.convert_sync_batchnorm(MAIN["resnet"].make_model()), MAIN["resnet"].make_data, None, sgd
)
VISION_LANGUAGE = {"llava": Case(llava, llava_batch), "qwen": Case(qwen_vl, qwen_batch)}
