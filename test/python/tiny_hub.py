"""A Hugging Face model folder that needs no download, and text for it."""

import datetime

import numpy as np
import tokenizers
import torch
import transformers

from fsdpc._cli.tokenizing import Tokenizing
from programs import ROOT

TEXT = (ROOT / "LICENSE").read_text()
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def make_tokenizer():
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator([TEXT], vocab_size=301, special_tokens=["</s>"], show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, eos_token="</s>", chat_template=TEMPLATE
    )


def tokenizing_for(tokenizer, stop_ids=(), now=None, special_tokens=None):
    return Tokenizing(tokenizer, len(tokenizer), stop_ids, now or datetime.datetime.now(), special_tokens)


def learned_runs(tokenizer, stored):
    """The text of each run of learned tokens."""
    runs = np.split(stored, np.flatnonzero(np.diff(stored >= 0)) + 1)
    return [tokenizer.decode(run) for run in runs if run[0] >= 0]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def write_model(folder, positions=32, layers=1):
    """As models come: in 16 bits, in several files, and with a tied head."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=301,
        hidden_size=20,
        intermediate_size=31,
        num_hidden_layers=layers,
        num_attention_heads=2,
        max_position_embeddings=positions,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).half().save_pretrained(folder, max_shard_size="13KB")
    make_tokenizer().save_pretrained(folder)
    return folder
