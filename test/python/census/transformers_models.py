"""A subject for each model type in the auto mappings of transformers."""

import copy
import functools

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

from . import audio, images, text, unusual
from .overrides import ARGUMENTS, ATTRIBUTES
from .search import first_that_works, parameters_of
from .shrink import AUDIO_TOKEN, IMAGE_TOKEN, VIDEO_TOKEN, configurations_in, shrink
from .subject import Subject, Workload
from .weights import perturbed

MAXIMUM_PARAMETERS = 12_000_000


def _only(make_batch):
    return lambda model: [functools.partial(make_batch, model)]


def _seq2seq_forms(model):
    """The mapping includes language models that take audio."""
    takes_audio = {"input_features", "input_values"} & set(parameters_of(model.forward))
    return audio.forms(model) if takes_audio else _only(text.translated)(model)


# Kind -> task -> the auto mapping, and a function from a model to the candidates for its batches.
TASKS = {
    "causal": {"": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, _only(text.causal))},
    "masked": {"": (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, _only(text.masked))},
    "seq2seq": {"": (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, _seq2seq_forms)},
    "image-text": {"": (modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, images.forms)},
    "speech": {
        ":ctc": (
            modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
            lambda model: audio.forms(model, lambda v: text.targets(v, 4)),
        ),
        ":seq2seq": (modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES, audio.forms),
        ":classes": (
            modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
            lambda model: audio.forms(model, lambda _: text.classes()),
        ),
    },
    "vision": {"": (modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, _only(images.classified))},
}


def _override(config):
    # The whole model's entry comes last, so that it wins over those of its parts.
    for each in reversed(list(configurations_in(config))):
        for path, value in ATTRIBUTES.get(each.model_type, {}).items():
            *parts, name = path.split(".")
            owner = functools.reduce(getattr, parts, each)
            vars(owner)[owner.attribute_map.get(name, name)] = copy.deepcopy(value)


def _fill_missing_tokens(config):
    """A checkpoint's configuration has these tokens, where some defaults lack them."""
    for modality, token in (("image", IMAGE_TOKEN), ("video", VIDEO_TOKEN), ("audio", AUDIO_TOKEN)):
        for name in (f"{modality}_token_id", f"{modality}_token_index"):
            if vars(config).get(name, token) is None:
                vars(config)[name] = token
    for each in configurations_in(config):
        for name, token in (("pad_token_id", 0), ("decoder_start_token_id", 1)):
            if config.is_encoder_decoder and getattr(each, name, None) is None:
                setattr(each, name, token)


def configuration(kind, model_class):
    config_class = model_class.config_class
    config = shrink(config_class(**copy.deepcopy(ARGUMENTS.get(config_class.model_type, {}))))
    _fill_missing_tokens(config)
    if kind == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if "Classification" in model_class.__name__:
        config.num_labels = text.CLASSES
    _override(config)
    return config


def _workload(kind, class_name, forms):
    model_class = getattr(hf, class_name)
    config = configuration(kind, model_class)
    with torch.device("meta"):
        sizes = {
            name: each.numel() for name, each in model_class._from_config(copy.deepcopy(config)).named_parameters()
        }
    if sum(sizes.values()) > MAXIMUM_PARAMETERS:
        raise ValueError(f"{sum(sizes.values()):,} parameters remain, the largest being {max(sizes, key=sizes.get)}")
    model = perturbed(model_class._from_config(config, dtype=torch.float32))
    forms = _only(unusual.BATCHES[class_name]) if class_name in unusual.BATCHES else forms
    return first_that_works(Workload(model, form, unusual.LOSSES.get(class_name)) for form in forms(model))


def subjects(kind):
    # Importing one model imports what all of them share, which the forked children then have.
    hf.LlamaForCausalLM, hf.LlavaForConditionalGeneration  # noqa: B018
    return [
        # A type with several classes is examined in the first.
        Subject(
            kind, name + task, functools.partial(_workload, kind, each if isinstance(each, str) else each[0], forms)
        )
        for task, (mapping, forms) in TASKS[kind].items()
        for name, each in mapping.items()
    ]
