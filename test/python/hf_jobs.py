"""Jobs for Hugging Face's Trainer and TRL's. As a script, it trains one with fsdpc: `hf_jobs.py JOB MODEL FOLDER`."""

import random
import sys

import datasets
import peft
import torch
import transformers
import trl

import fsdpc
from tiny_hub import TEXT

STEPS, GLOBAL_BATCH = 4, 6
# A rank that is to train on a GPU changes this.
USE_CPU = True
WORDS = TEXT.split()


def phrase(number, most=9):
    choices = random.Random(number)
    start = choices.randrange(len(WORDS) - most)
    return " ".join(WORDS[start : start + choices.randrange(2, most)])


def arguments(kind, folder, **options):
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    defaults = {
        "use_cpu": USE_CPU,
        "bf16": False,
        "max_steps": STEPS,
        "per_device_train_batch_size": GLOBAL_BATCH // ranks,
        "per_device_eval_batch_size": GLOBAL_BATCH // ranks,
        "learning_rate": 1e-2,
        # With the default, AdamW would blow up the rounding of gradients that are nearly zero.
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_steps": 2,
        "report_to": "none",
        "disable_tqdm": True,
    }
    return kind(str(folder), **defaults | options)


def load(source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.pad_token = tokenizer.eos_token
    return model, tokenizer


def accuracy(prediction):
    labels = prediction.label_ids[:, 1:]
    logits = torch.tensor(prediction.predictions[:, :-1])[labels != -100]
    return {"accuracy": (logits.argmax(1).numpy() == labels[labels != -100]).mean(), "spread": float(logits.std())}


def causal(source, folder, adapter=None, **options):
    model, tokenizer = load(source)
    rows = [tokenizer(phrase(number)) for number in range(60)]
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2} | options
    return transformers.Trainer(
        peft.get_peft_model(model, adapter) if adapter else model,
        arguments(transformers.TrainingArguments, folder, **options),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        rows[:49],
        rows[49:],
        compute_metrics=accuracy,
    )


def lora(source, folder):
    adapter = peft.LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    return causal(source, folder, adapter, activation_checkpointing=True, load_best_model_at_end=True)


def adafactor(source, folder):
    return causal(source, folder, optim="adafactor", learning_rate=1e-3, eval_strategy="no")


def bfloat16(source, folder):
    return causal(source, folder, bf16=True, eval_strategy="no")


class Penalising(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        return super().compute_loss(model, inputs, **options) + 0.01 * sum(p.square().sum() for p in model.parameters())


def with_a_penalty(source, folder):
    trainer = causal(source, folder, eval_strategy="no")
    trainer.__class__ = Penalising
    return trainer


def classifier(source, folder):
    """Each rank draws its own head, and the optimizer is older than the trainer."""
    tokenizer = load(source)[1]
    torch.manual_seed(torch.distributed.get_rank())
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source, dtype=torch.float32, pad_token_id=0)
    rows = [{**tokenizer(phrase(number)), "label": number % 2} for number in range(30)]
    return transformers.Trainer(
        model,
        arguments(
            transformers.TrainingArguments, folder, load_best_model_at_end=True, eval_strategy="steps", eval_steps=2
        ),
        train_dataset=rows,
        eval_dataset=rows[:7],
        processing_class=tokenizer,
        optimizers=(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), None),
    )


def sft(source, folder):
    model, tokenizer = load(source)
    data = datasets.Dataset.from_list([{"prompt": phrase(n), "completion": " " + phrase(n + 99)} for n in range(30)])
    config = arguments(trl.SFTConfig, folder, eval_strategy="steps", eval_steps=2)
    return trl.SFTTrainer(model, config, train_dataset=data, eval_dataset=data.take(6), processing_class=tokenizer)


def dpo(source, folder, adapter=None):
    model, tokenizer = load(source)
    rows = [{"prompt": phrase(n), "chosen": " " + phrase(n + 99), "rejected": " " + phrase(n + 199)} for n in range(30)]
    reference = None if adapter else load(source)[0]
    return trl.DPOTrainer(
        model,
        reference,
        arguments(trl.DPOConfig, folder, beta=0.5),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=adapter,
    )


def dpo_with_lora(source, folder):
    return dpo(source, folder, peft.LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM"))


def fixed_rollouts(prompts, trainer):
    encode, first = trainer.processing_class.encode, 50 * trainer.state.global_step + 10 * trainer.args.process_index
    completions = [encode(phrase(first + number, most=4)) for number in range(len(prompts))]
    return {"prompt_ids": list(map(encode, prompts)), "completion_ids": completions, "logprobs": None}


def length(completions, **_):
    return [float(len(completion)) for completion in completions]


def grpo(source, folder, rollouts=fixed_rollouts):
    model, tokenizer = load(source)
    return trl.GRPOTrainer(
        model,
        length,
        arguments(trl.GRPOConfig, folder, num_generations=3, max_completion_length=5, beta=0.1),
        train_dataset=datasets.Dataset.from_list([{"prompt": phrase(number)} for number in range(30)]),
        processing_class=tokenizer,
        rollout_func=rollouts,
    )


def grpo_that_generates(source, folder):
    return grpo(source, folder, None)


if __name__ == "__main__":
    job, source, folder = sys.argv[1:]
    transformers.TrainingArguments(folder, use_cpu=True).device  # noqa: B018
    trainer = fsdpc.prepare(globals()[job](source, folder))
    trainer.train()
    trainer.save_model()
