"""Meta-learn LoRA adapters, so that a language model learns an intent from five utterances."""

import argparse
import copy
from pathlib import Path
from typing import Any

import pandas
import peft
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import metalearn as ml

SHOTS, TOKENS = 5, 12


def next_token_loss(output: Any, y: Tensor) -> Tensor:
    return F.cross_entropy(output.logits.flatten(0, 1), y.flatten())


def intents_as_tasks(table: Path, model: str) -> ml.tasks.TaskSource:
    """A task is the utterances of one intent. A fifth of the intents each validate and test."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token
    groups = [list(rows["text"]) for _, rows in pandas.read_csv(table).groupby("intent")]
    order, tasks = torch.randperm(len(groups)).tolist(), list[list[ml.Task]]()

    def encoded(texts: list[str]) -> tuple[dict[str, Tensor], Tensor]:
        options = {"padding": "max_length", "truncation": True, "max_length": TOKENS + 1}
        found = tokenizer([tokenizer.bos_token + t for t in texts], return_tensors="pt", **options)
        ids, mask = found["input_ids"], found["attention_mask"]
        x = {"input_ids": ids[:, :-1], "attention_mask": mask[:, :-1]}
        return x, ids[:, 1:].masked_fill(mask[:, 1:] == 0, -100)

    for texts in (groups[place] for place in order):
        draws = torch.randperm(len(texts))[: len(texts) // (2 * SHOTS) * 2 * SHOTS].view(
            -1, 2, SHOTS
        )
        pairs = ([encoded([texts[row] for row in rows]) for rows in draw] for draw in draws)
        tasks.append([ml.Task(*support, *query) for support, query in pairs])
    fifth = len(tasks) // 5
    return ml.tasks.Fixed(
        [task for own in tasks[2 * fifth :] for task in own],
        val=[own[0] for own in tasks[:fifth]],
        test=[own[0] for own in tasks[fifth : 2 * fifth]],
    )


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV file with the columns text and intent")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=60, help="outer steps")
    parser.add_argument("--out", type=Path, default=Path("runs/lora"))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    torch.manual_seed(options.seed)
    tasks = intents_as_tasks(options.table, options.model)
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, **no_dropout)
    adapters = peft.LoraConfig(r=4, lora_alpha=16, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, adapters)
    start = copy.deepcopy(peft.get_peft_model_state_dict(model))
    results, scores = {}, {}
    # With no inner step in training, MAML is ordinary training. Both are fine-tuned alike.
    for name, steps in (("meta-learned", 1), ("ordinary", 0)):
        peft.set_peft_model_state_dict(model, start)
        maml = ml.MAML(model, loss=next_token_loss, lr=0.2, steps=steps, eval_steps=1)
        optimizer = torch.optim.Adam([p for p in maml.parameters() if p.requires_grad], 0.01)
        trainer = ml.Trainer(
            *(maml, tasks, optimizer),
            run_dir=options.out / name,
            steps=options.steps,
            scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps),
            meta_batch=2,
            execution="batched",
            clip_norm=1.0,
            monitor="loss",
            val_tasks=4,
            test_tasks=2,
            store_frozen=False,
        )
        trainer.fit(resume=True)
        losses = {}
        for maml.lr in (0.05, 0.1, 0.2, 0.4):
            losses[maml.lr] = ml.evaluate(maml, tasks, split="val", count=10).loss.mean
        maml.lr = min(losses, key=losses.__getitem__)
        found = ml.evaluate(maml, tasks)
        results[name], scores[name] = found.loss.mean, found.per_task["loss"][:, -1]
        print(f"{name}, fine-tuned at {maml.lr}: {found}")
    gain = scores["meta-learned"] - scores["ordinary"]
    print(f"Difference in loss: {gain.mean():+.3f} +/- {1.96 * gain.std() / len(gain) ** 0.5:.3f}")
    return results


if __name__ == "__main__":
    main()
