"""Hugging Face's Trainer and accelerate with a compiled model."""

import accelerate
import pytest
import thunder
import torch
import transformers
from accelerate.state import AcceleratorState

import thunder_amp
from tests.helpers import ROUNDED, assert_like_eager, assert_same, eager, gradients, regions, unfused

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # so that what the Trainer sets is taken back
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    yield
    AcceleratorState._reset_state(True)


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, attention_dropout=0.1))


def sentences():
    generator = torch.Generator().manual_seed(1)
    lengths = (5, 9, 7, 3, 12, 4, 8, 6, 10, 5, 11, 4, 6, 9, 3, 7)
    return [{"input_ids": torch.randint(1, 32, (length,), generator=generator), "unused": 0} for length in lengths]


def padded(rows):
    assert all("unused" not in row for row in rows)  # the Trainer has read the signature of `forward`
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def make_trainer(model, directory, **settings):
    arguments = transformers.TrainingArguments(
        directory,
        use_cpu=True,
        bf16=True,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=4,
        learning_rate=0.01,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    return transformers.Trainer(model, arguments, padded, sentences(), sentences()[:5])


def outcome(trainer):
    losses = [line.get("loss", line.get("eval_loss")) for line in trainer.state.log_history[:-1]]
    return torch.tensor(losses), dict(trainer.model.state_dict())


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_trainer_pads_accumulates_evaluates_and_resumes_as_in_eager(tmp_path, checkpointing):
    results = {}
    for wrap in (eager, unfused):
        trainer = make_trainer(wrap(llama()), tmp_path / wrap.__name__, gradient_checkpointing=checkpointing)
        trainer.train()
        results[wrap] = outcome(trainer)
    assert len(results[eager][0]) == 6
    assert_same(results[unfused], results[eager])
    stats = thunder.compile_stats(trainer.model)
    assert stats.calls == 10 and not stats.eager_calls

    for saved, wrap in (("eager", unfused), ("unfused", eager)):
        trainer = make_trainer(wrap(llama()), tmp_path / "resumed", gradient_checkpointing=checkpointing)
        trainer.train(resume_from_checkpoint=str(tmp_path / saved / "checkpoint-2"))
        assert_same(outcome(trainer), results[eager])


def test_a_model_that_is_compiled_in_place_by_the_backend(tmp_path):
    results = []
    for options in (None, {"executors": ["torch"]}):
        model = llama()
        if options:
            model.compile(backend="thunder_amp", options=options, dynamic=True)
        trainer = make_trainer(model, tmp_path)
        trainer.train()
        results.append(outcome(trainer)[0])
    assert_same(*results, ROUNDED)
    assert thunder_amp.last_graphs(model)


def test_accelerate_trains_as_in_eager_and_unwraps_to_a_compiled_model():
    made = []

    def scenario(jit):
        accelerator, model = accelerate.Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2), jit(llama())
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        batch = padded([{"input_ids": row["input_ids"]} for row in sentences()[:2]])
        for _ in range(4):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
        made.append(accelerator.unwrap_model(model, keep_fp32_wrapper=False))
        with torch.autocast("cpu"):
            return made[-1](**batch).logits, dict(model.state_dict())

    assert_like_eager(scenario)
    assert thunder.compile_stats(made[-1]).calls == 5


@pytest.mark.slow
def test_a_mixture_of_experts_through_the_backend_with_fused_kernels():
    made = []

    def scenario(compile_model):
        config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=4, use_cache=False)
        model, ids = transformers.MixtralForCausalLM(config), torch.randint(32, (2, 6))
        made.append(compile_model(model))
        with torch.autocast("cpu"):
            loss = made[-1](ids, labels=ids).loss
        return loss, gradients(loss, *model.parameters())

    assert_like_eager(scenario, lambda model: torch.compile(model, backend="thunder_amp"), ROUNDED)
    assert any(regions(thunder.last_traces(graph)[-1]) for graph in thunder_amp.last_graphs(made[-1]))
