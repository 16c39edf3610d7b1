"""Vision-language, speech, diffusion and expert models train through `Trainer` as they do in PyTorch."""

import dataclasses

import pytest
import torch

import fsdpc
from models import numbers, oracle_on_ranks, oracle_step, rows
from ranks import run_ranks
from real_models import REAL, SYNC_RESNET, VISION_LANGUAGE, utterances, wav2vec2
from repeats import combinations
from runs import assert_same_run, train
from zoo import MAIN


def uneven_steps(case, size):
    """The ranks have one or two samples. The last rank has none in the last step."""
    data = case.data(6 * size)
    steps = [
        [[rows(data, 2 * (step * size + rank), 2 - (rank + step) % 2)] for rank in range(size)] for step in range(3)
    ]
    steps[-1][-1] = []
    return steps


def train_unevenly(rank, size, name):
    case = REAL.get(name, SYNC_RESNET)
    trainer, curve = train(rank, case, uneven_steps(case, size))
    return curve, trainer.state_dict()


@pytest.mark.parametrize(("name", "size"), combinations(REAL, [2, 3], quick=[("wav2vec2", 2), ("expert_loop", 2)]))
def test_a_model_matches_pytorch(name, size):
    model, optimizer = REAL[name].build()
    curve = oracle_on_ranks(REAL[name], model, optimizer, uneven_steps(REAL[name], size))
    assert_same_run(run_ranks(size, train_unevenly, name)[0], curve, model)


@pytest.mark.parametrize("size", combinations([2, 3], quick=[(3,)]))
def test_sync_batch_norm_has_the_statistics_of_the_global_batch(size):
    plain = dataclasses.replace(SYNC_RESNET, make_model=MAIN["resnet"].make_model)
    model, optimizer = plain.build()
    curve = oracle_on_ranks(plain, model, optimizer, uneven_steps(plain, size))
    assert_same_run(run_ranks(size, train_unevenly, "resnet")[0], curve, model)


# For each step and rank, the images of each sample. Rank 1 begins without any, and in one step no rank has any.
IMAGES = [
    [[1, 2], [0, 0], [1]],
    [[0], [2, 1], [0, 1]],
    [[0, 0], [0], [0]],
    [[1, 0], [1, 1], [2, 2]],
]


def batches_with_images(name, size):
    torch.manual_seed(1)
    return [[VISION_LANGUAGE[name].make_data(images) for images in step[:size]] for step in IMAGES]


def train_with_images(rank, size, name):
    steps = batches_with_images(name, size)
    trainer = fsdpc.Trainer(*VISION_LANGUAGE[name].build(), steps[0][rank])
    return [numbers(trainer.step(step[rank])) for step in steps], trainer.state_dict()


@pytest.mark.parametrize(("name", "size"), combinations(VISION_LANGUAGE, [1, 2, 3], quick=[("llava", 2)]))
def test_the_number_of_images_varies_and_a_rank_may_have_none(name, size):
    (model, optimizer), curve = VISION_LANGUAGE[name].build(), []
    for step in batches_with_images(name, size):
        keys = dict.fromkeys(key for batch in step for key in batch)
        whole = {key: torch.cat([batch[key] for batch in step if key in batch]) for key in keys}
        curve.append(oracle_step(model, optimizer, model(**whole).loss))
    assert_same_run(run_ranks(size, train_with_images, name)[0], curve, model)


@pytest.mark.soak
def test_a_speech_model_trains_with_its_default_masking_and_dropped_layers():
    torch.manual_seed(0)
    model = wav2vec2(
        mask_time_prob=0.3, mask_time_length=2, mask_feature_prob=0.2, mask_feature_length=2, layerdrop=0.3
    )
    batch = utterances(3)
    trainer = fsdpc.Trainer(model.train(), torch.optim.SGD(model.parameters(), lr=0), batch)
    losses = torch.stack([trainer.step(batch).loss for _ in range(12)])
    assert losses.isfinite().all()
    assert len(losses.unique()) == len(losses)
