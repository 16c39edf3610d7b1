"""Imported by the server from which ranks are forked. It does once what each rank's first trace would do."""

import atexit
import gc

import torch

from fsdpc._capture.graph import Variant
from fsdpc._capture.program import Capture, Example
from fsdpc._model.inventory import Inventory
from models import BATCH, adamw, gpt2, llama, tokens

# A forked process can use neither CUDA, autograd's engine nor OpenMP's threads once its parent has.
if not torch.cuda.device_count():
    torch.set_num_threads(1)
    for model in (gpt2(layers=1), llama(layers=1)):
        capture = Capture(Inventory(model), adamw(model), Example.fixed(tokens(BATCH)), None, None)
        capture.program(Variant(evaluation=True), frozenset(), ())

# Otherwise each rank's first collection would copy all of the server's pages.
gc.collect()
gc.freeze()
atexit.register(gc.unfreeze)
