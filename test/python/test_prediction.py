"""`Trainer.predict` and `Trainer.gathered` give what the trained model gives in PyTorch."""

import pytest
import torch
import transformers

import fsdpc
from drop_in import counting
from models import adamw, llama, tokens
from ranks import run_ranks


def trained(rank, **options):
    """A trainer after one step, its model, and a plain copy of that."""
    torch.manual_seed(0)
    model, batch = llama(layers=1, attention_dropout=0.5, tie_word_embeddings=True), tokens(2)
    trainer = fsdpc.Trainer(model, adamw(model), batch, **options)
    trainer.step(batch)
    plain = llama(layers=1, tie_word_embeddings=True).eval()
    plain.load_state_dict(trainer.state_dict())
    torch.manual_seed(rank)
    return trainer, model, plain


def predict(rank, size, options):
    trainer, model, plain = trained(rank, **options)
    precision = options.get("precision", "fp32")
    if precision == "bf16-params":
        for parameter in plain.parameters():
            parameter.data = parameter.data.bfloat16()
    limits = {"rtol": 0, "atol": 1e-5 if precision == "fp32" else 2**-6}
    with counting() as counts, torch.autocast("cpu", enabled=precision == "bf16"):
        for length in (5 + rank, 9, 3):
            batch = {"input_ids": tokens(2, length)["input_ids"]}
            expected = plain(**batch).logits.detach()
            torch.testing.assert_close(
                trainer.predict(batch, lambda m, b: m(**b).logits[:, -1]), expected[:, -1], **limits
            )
    assert (counts["forwards"], counts.warnings) == (3, []), (counts, counts.warnings)
    assert counts["traces"] <= 2, counts
    torch.testing.assert_close(trainer.predict(batch).logits, expected, **limits)
    last = trainer.predict(batch if rank == 0 else None)
    torch.testing.assert_close(last and last.logits, expected if rank == 0 else None, **limits)
    assert model.training
    assert trainer.step(tokens(2)).loss.isfinite()


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {"precision": "bf16", "memory_budget": "1GiB"}),
        (2, {"precision": "bf16-params", "strategy": "shard_grad_op"}),
        (2, {"precision": "bf16", "strategy": "shard_optimizer"}),
        (3, {}),
    ],
    ids=str,
)
def test_predict(size, options):
    run_ranks(size, predict, options)


def gather(rank, size, folder):
    trainer, model, plain = trained(rank)
    prompt, greedy = tokens(1, 3)["input_ids"], {"max_new_tokens": 2 + rank, "do_sample": False, "pad_token_id": 0}
    with trainer.gathered():
        assert torch.equal(model.eval().generate(prompt, **greedy), plain.generate(prompt, **greedy))
        if rank == 0:
            model.save_pretrained(folder)
            saved = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
            torch.testing.assert_close(saved, plain.state_dict(), rtol=0, atol=0)
        with pytest.raises(fsdpc.StepError, match="inside gathered"):
            trainer.step(tokens(2))
    with pytest.warns(RuntimeWarning, match="Each such call gathers the whole model"):
        generated = trainer.predict(prompt, lambda model, ids: model.generate(ids, **greedy))
    assert torch.equal(generated, plain.generate(prompt, **greedy))
    with (
        pytest.raises(fsdpc.StepError, match=r"'model\.norm\.weight' was written"),
        trainer.gathered(),
        torch.no_grad(),
    ):
        model.model.norm.weight.zero_()
    with pytest.raises(fsdpc.Error, match="no longer holds its values"):
        model(prompt)
    model.train()
    assert trainer.step(tokens(2)).loss.isfinite()


def test_gathered(tmp_path):
    run_ranks(2, gather, tmp_path)
