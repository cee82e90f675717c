"""Real models that cannot be traced whole give eager's gradients, with most of their matrix products compiled."""

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

import thunder_amp
from tests.helpers import ROUNDED, assert_like_eager, gradients_by_module
from tests.models.zoo import DECODER, SIZES, VOCABULARY, text

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::thunder_amp.FallbackWarning")]
PRODUCTS = {"linear", "matmul", "bmm", "einsum", "conv1d", "scaled_dot_product_attention"}


class Products(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, fn, types, args=(), kwargs=None):
        self.count += getattr(fn, "__name__", "").strip("_") in PRODUCTS
        return fn(*args, **(kwargs or {}))


def wav2vec2():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (3, 3)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(**SIZES, **convolutions, **positions, vocab_size=VOCABULARY, mask_time_length=2)
    return hf.Wav2Vec2ForCTC(config)


def audio():
    return {"input_values": torch.randn(2, 120), "labels": torch.randint(1, VOCABULARY, (2, 4))}


def longformer():
    return hf.LongformerForMaskedLM(hf.LongformerConfig(**SIZES, vocab_size=VOCABULARY, attention_window=4))


def dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, max_position_embeddings=4, rope_parameters=rope))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("build", "make_batch"), [(wav2vec2, audio), (longformer, text), (dynamic_rope, text)])
def test_training(build, make_batch, checkpointing):
    made = []

    def scenario(jit):
        np.random.seed(0)
        model, seen = build().train(), []
        if checkpointing:
            model.gradient_checkpointing_enable()
        made[:] = model, jit(model)
        for _ in range(3):
            model.zero_grad()
            with torch.autocast("cpu"):
                loss = made[1](**make_batch()).loss
            loss.backward()
            seen.append((loss, gradients_by_module(model)))
        return seen

    assert_like_eager(scenario, tolerance=ROUNDED)
    model, compiled = made
    model.config.layerdrop = 0.0
    with torch.autocast("cpu"):
        compiled(**make_batch())
        with Products() as all_products:
            model(**make_batch())
    report = thunder_amp.explain(compiled)
    assert report.eager and sum(call.call in PRODUCTS for call in report.calls) >= all_products.count * 2 / 3


def test_a_lightning_step_that_logs_metrics():
    lightning, torchmetrics = pytest.importorskip("lightning"), pytest.importorskip("torchmetrics")
    steps = []

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 3))
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            logits = self(batch[0])
            loss = nn.functional.cross_entropy(logits, batch[1])
            self.accuracy(logits, batch[1])
            self.log("loss", loss, on_epoch=True)
            self.log("accuracy", self.accuracy, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def scenario(jit):
        task, batches = Task(), [(torch.randn(6, 4), torch.randint(3, (6,))) for _ in range(4)]
        task.training_step = jit(task.training_step)
        steps.append(task.training_step)
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False)
        trainer = lightning.Trainer(accelerator="cpu", precision="bf16-mixed", max_epochs=2, **quiet)
        trainer.fit(task, torch.utils.data.DataLoader(batches, None))
        return dict(trainer.callback_metrics), list(task.parameters())

    assert_like_eager(scenario, tolerance=ROUNDED)
    report = thunder_amp.explain(steps[-1])
    assert [call.module for call in report.calls if call.call == "linear"] == ["net.0", "net.2"]
