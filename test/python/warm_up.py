"""Imported by the server from which ranks are forked. It does once what each rank's first trace would do."""

import gc

import torch

from fsdpc._capture.graph import Variant
from fsdpc._capture.inventory import Inventory
from fsdpc._capture.python_state.tracing import PythonState
from fsdpc._capture.trace import Tracer
from models import BATCH, gpt2, llama, tokens

# A forked process can use neither CUDA, autograd's engine nor OpenMP's threads once its parent has.
if not torch.cuda.device_count():
    torch.set_num_threads(1)
    for make in (gpt2, llama):
        inventory = Inventory(make(layers=1))
        with PythonState(inventory, None, ()).tracing():
            Tracer(inventory, tokens(BATCH), None, None, ()).trace(Variant(evaluation=True), ())

# Otherwise each rank's first collection would copy all of the server's pages.
gc.collect()
gc.freeze()
