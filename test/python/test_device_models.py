"""Real architectures, optimizers and loops give PyTorch's numbers on a GPU.

The stand-in is too slow for these, and lacks the kernels of cuBLAS, cuDNN and ATen that they are about.
"""

import copy

import pytest
import torch
import transformers

import fsdpc
from bounds import MULTIPLE, bound_for_bf16
from drop_in import counting
from gpu_workloads import WORKLOADS
from masks import packed, padded
from models import BATCH, VOCABULARY, Case, llama, oracle_on_ranks, tokens
from places import PLACES
from ranks import run_ranks
from runs import assert_same_run, train
from test_any_optimizer import ALL
from test_models import STEPS, steps_of
from tiny_hub import write_model
from zoo import MAIN, ZOO, build

JOBS = [("cuda", 1), ("cuda-shared", 2)]
# Heads of this width in bf16 go to cuDNN or to flash attention, and rows of this length take several tiles.
WIDE = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 200, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "use_cache": False}
LENGTH = 600
LONG = {
    f"{name}-{make_batch.__name__}": Case(
        build(kind, **WIDE, **HEADS, **options), lambda samples, make=make_batch: make(samples, LENGTH)
    )
    for name, kind, options in (
        ("llama", "LlamaForCausalLM", {}),
        ("mistral", "MistralForCausalLM", {"sliding_window": 100}),
        ("experts", "Qwen3MoeForCausalLM", {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 48}),
    )
    for make_batch in (tokens, packed, padded)
}
CASES = {**ZOO, **LONG, "optimizers": ALL}


def train_case(rank, size, name, place, precision):
    trainer, curve = train(rank, CASES[name], steps_of(CASES[name], size), precision=precision, **place.options)
    return curve, trainer.state_dict()


def run_on(where, size, function, *arguments):
    PLACES[where].require(size)
    return run_ranks(size, function, *arguments, variables=PLACES[where].variables)[0]


@pytest.mark.parametrize(
    ("name", "where", "size"), [*((name, *JOBS[0]) for name in CASES), ("optimizers", *JOBS[1]), ("lora", *JOBS[1])]
)
def test_float32_matches_pytorch(name, where, size):
    run = run_on(where, size, train_case, name, PLACES[where], "fp32")
    model, optimizer = CASES[name].build()
    assert_same_run(run, oracle_on_ranks(CASES[name], model, optimizer, steps_of(CASES[name], size)), model)


# On a single batch of 2, BatchNorm puts autocast's own gradient outside the bound. So does a tie in Mixtral's router
# that is broken the other way, and bf16 has several. The experts of the long cases all get each token.
ROUNDED = [
    *((name, "bf16", *JOBS[name == "resnet"]) for name in MAIN if name != "mixtral"),
    *((name, "bf16-params", *JOBS[0]) for name in LONG),
    ("experts-tokens", "bf16", *JOBS[0]),
]


@pytest.mark.parametrize(("name", "precision", "where", "size"), ROUNDED)
def test_bf16_is_as_close_to_float32_as_pytorchs(name, precision, where, size):
    run = run_on(where, size, train_case, name, PLACES[where], precision)
    bound_for_bf16(CASES[name], steps_of(CASES[name], size), precision=precision).check(*run)


def gradients_in_pytorch(workload, model, batch, dtype):
    twin = copy.deepcopy(model)
    for parameter in twin.parameters():
        parameter.data = parameter.data.to(dtype)
    workload.loss(twin, {key: tensor.cuda() for key, tensor in batch.items()}).backward()
    return {name: p.grad.float() for name, p in twin.named_parameters() if p.requires_grad}


def errors_at_full_size(_rank, _size, name):
    """For each parameter, how far our gradient and PyTorch's in bf16 lie from that in float32."""
    workload, rate = WORKLOADS[name], 1024
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = workload.make_model().train()
    trained = {key: p for key, p in model.named_parameters() if p.requires_grad}
    for parameter in trained.values():
        parameter.data += 0.01 * torch.randn_like(parameter)
    batch = {key: tensor[:1, :2048] for key, tensor in workload.batch(0).items()}
    exact, rounded = (gradients_in_pytorch(workload, model, batch, dtype) for dtype in (torch.float32, torch.bfloat16))
    theirs = {key: (rounded.pop(key) - exact[key]).norm().item() for key in trained}
    before = {key: p.detach().clone() for key, p in trained.items()}
    torch.cuda.empty_cache()
    optimizer = torch.optim.SGD(trained.values(), lr=0)
    trainer = fsdpc.Trainer(model, optimizer, batch, workload.loss, precision="bf16-params", max_grad_norm=1e9)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = rate * (step == STEPS - 1)
        trainer.step(batch)
    after = trainer.sharded_state_dict()
    ours = {key: (before[key] - after[key].view_as(before[key])) / rate - exact[key] for key in trained}
    return {key: (ours[key].norm().item(), theirs[key]) for key in trained}


@pytest.mark.parametrize("name", ["packed", "lora", "experts", "gpt2"])
@pytest.mark.parametrize("where", ["cuda"])
def test_gradients_at_full_size_are_as_close_to_float32_as_pytorchs(where, name):
    errors = run_on(where, 1, errors_at_full_size, name)
    print(f"ours are at most {max(ours / theirs for ours, theirs in errors.values()):.2f} times as far off")
    assert {key: pair for key, pair in errors.items() if not pair[0] <= MULTIPLE * pair[1]} == {}


def predict_and_generate(_rank, _size, place):
    torch.manual_seed(0)
    model, batch = llama(layers=2), tokens(BATCH)
    reference = copy.deepcopy(model).eval()
    trainer = fsdpc.Trainer(model, torch.optim.SGD(model.parameters(), lr=0.1), batch, **place.options)
    for _ in range(STEPS):
        trainer.step(batch)
    reference.load_state_dict(trainer.state_dict())
    logits = trainer.predict(batch, lambda m, b: m(b["input_ids"]).logits)
    torch.testing.assert_close(logits.cpu(), reference(batch["input_ids"]).logits)
    options = {"max_new_tokens": 5, "do_sample": False}
    with trainer.gathered():
        generated = model.generate(batch["input_ids"].to(trainer.device), **options)
    assert torch.equal(generated.cpu(), reference.generate(batch["input_ids"], **options))


@pytest.mark.parametrize(("where", "size"), JOBS)
def test_predictions_and_generated_tokens_match_pytorch(where, size):
    run_on(where, size, predict_and_generate, PLACES[where])


def train_with_hugging_face(_rank, _size, source, folder, bf16):
    """With fsdpc and without it, across a resume. Returns what each logged."""
    generator = torch.Generator().manual_seed(0)
    rows = [dict.fromkeys(("input_ids", "labels"), row) for row in torch.randint(301, (40, 24), generator=generator)]
    options = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "gradient_accumulation_steps": 2, "bf16": bf16}
    options |= {"per_device_train_batch_size": 3, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "report_to": "none"}
    logs = []
    for name, prepare in (("plain", lambda trainer: trainer), ("fsdpc", fsdpc.prepare)):
        for checkpoint in (None, str(folder / name / "checkpoint-3")):
            model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
            arguments = transformers.TrainingArguments(str(folder / name), **options)
            trainer = prepare(transformers.Trainer(model, arguments, train_dataset=rows))
            with counting() as counts:
                trainer.train(resume_from_checkpoint=checkpoint)
            assert (counts["forwards"] > 0, counts.warnings) == (name == "fsdpc", [])
        logs.append([(each["loss"], each["grad_norm"]) for each in trainer.state.log_history if "grad_norm" in each])
    return logs


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 2**-6)])
@pytest.mark.parametrize("where", ["cuda"])
def test_hugging_faces_trainer_logs_what_it_does_alone(where, bf16, tolerance, tmp_path):
    PLACES[where].require(1)
    source = str(write_model(tmp_path / "model", layers=2))
    expected, actual = run_on(where, 1, train_with_hugging_face, source, tmp_path, bf16)
    assert len(actual) == 6
    torch.testing.assert_close(torch.tensor(actual), torch.tensor(expected), rtol=tolerance, atol=0)
