"""LoRA adapters of a causal language model, and checkpoints without its frozen weights."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import metalearn as ml
from tests.support import assert_matches_finite_differences, assert_matches_loop, assert_same

SIZES = {"vocab_size": 30, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}
TOKENS = {"bos_token_id": 0, "eos_token_id": 0}


def with_adapters(kind="gpt2", seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, intermediate_size=8, **SIZES, **TOKENS)
    base = transformers.AutoModelForCausalLM.from_config(config)
    options = {"r": 2, "init_lora_weights": False, "fan_in_fan_out": kind == "gpt2"}
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options)).train()


def texts(generator):
    tokens = torch.randint(30, (6, 5), generator=generator)
    mask = (torch.arange(5) < torch.randint(2, 6, (6, 1), generator=generator)).long()
    x = [
        {"input_ids": tokens[rows], "attention_mask": mask[rows]}
        for rows in (slice(3), slice(3, 6))
    ]
    y = tokens.masked_fill(mask == 0, -100)
    return ml.Task(x[0], y[:3], x[1], y[3:])


def next_token_loss(output, y):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), y[:, 1:].flatten())


def own_loss(model, x, y, extras):
    return model(**x, labels=y).loss


TASKS = ml.tasks.Generated(texts)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_adapters_are_exact_when_batched_with_masks(kind):
    maml = ml.MAML(with_adapters(kind).double(), loss=next_token_loss, lr=0.5, steps=2)
    tasks = TASKS.sample("train", range(3))
    if kind == "gpt2":  # Llama's norm computes in float32
        assert_matches_finite_differences(maml, tasks[0], entries=1)
        assert_matches_loop(maml, tasks)
    else:
        report = ml.check(maml, tasks[:2], executions=["batched"])
        assert report.ok and report.executions["batched"] < 1e-9


@pytest.mark.parametrize("function", [{"loss": next_token_loss}, {"objective": own_loss}])
def test_accuracy_is_over_the_next_tokens_that_the_loss_counts(function):
    model, task = with_adapters().eval(), TASKS.task("test", 0)
    guesses = model(**task.query_x).logits.argmax(-1)
    task.query_y = torch.tensor(
        [[0, *row[:2], (row[2] + 1) % 30, -100] for row in guesses.tolist()]
    )
    found = ml.evaluate(ml.MAML(model, steps=0, **function), [task])
    assert found.accuracy.mean == pytest.approx(2 / 3)


def test_a_frozen_base_is_not_copied():
    maml, task = ml.MAML(with_adapters(), loss=next_token_loss), TASKS.task("test", 0)
    with torch.no_grad():
        adapted = maml.adapt(task.support_x, task.support_y)
    for name, own in maml.model.named_parameters():
        assert (adapted[name].data_ptr() == own.data_ptr()) != own.requires_grad


def test_checkpoints_can_leave_out_the_frozen_weights(tmp_path):
    class Thaw(ml.Callback):
        def on_step(self, trainer, step, metrics):
            trainer.algorithm.model.base_model.transformer.ln_f.bias.data += 1

    def fit(run, steps, seed=0):
        maml = ml.MAML(with_adapters(seed=seed), loss=next_token_loss)
        options = {"meta_batch": 2, "val_tasks": 2, "test_tasks": 2, "validate_every": 1}
        options |= {"store_frozen": False, "progress": False, "callbacks": [Thaw()]}
        optimizer = torch.optim.Adam(maml.parameters())
        ml.Trainer(maml, TASKS, optimizer, run_dir=tmp_path / run, steps=steps, **options).fit(
            resume=True
        )
        return maml

    expected = fit("whole", 2)
    fit("cut", 1)
    assert_same(fit("cut", 2).state_dict(), expected.state_dict(), 0)
    stored = torch.load(tmp_path / "cut/checkpoints/last.pt")["weights"]
    assert [name.split(".")[-3] for name in stored] == ["lora_A", "lora_B", "transformer"]
    assert_same(
        ml.load(tmp_path / "whole", model=with_adapters(), trust_code=True).state_dict(),
        expected.state_dict(),
        0,
    )
    with pytest.raises(ml.InputError, match="did not store its frozen weights"):
        fit("cut", 3, seed=1)


def test_a_commands_run_builds_its_frozen_weights_again(command):
    line = "train algorithm.freeze=[body.*] seed=3"
    line += " trainer.steps=1 trainer.val_tasks=2 trainer.test_tasks=2"
    command(f"{line} run_dir=all")
    command(f"{line} run_dir=some trainer.store_frozen=false")
    assert list(torch.load("some/checkpoints/best.pt")["weights"]) == ["head.weight", "head.bias"]
    assert_same(ml.load("some").state_dict(), ml.load("all").state_dict(), 0)
