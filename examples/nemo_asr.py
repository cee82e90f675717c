"""Trains a small NeMo Conformer-CTC on made-up audio, in bfloat16, with its encoder and decoder compiled.

pip install "nemo-toolkit[asr]==3.0.0"
python examples/nemo_asr.py conformer.nemo
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import lightning.pytorch as pl
import torch
from nemo.collections.asr.models import EncDecCTCModel
from omegaconf import OmegaConf

from thunder_amp.lightning import ThunderAMP

LABELS = list(" abcdefg")
CONFIG = f"""
sample_rate: 16000
labels: {LABELS}
ctc_reduction: mean_batch
preprocessor:
  _target_: nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor
  features: 16
encoder:
  _target_: nemo.collections.asr.modules.ConformerEncoder
  feat_in: 16
  n_layers: 1
  d_model: 32
  n_heads: 2
  conv_kernel_size: 5
decoder:
  _target_: nemo.collections.asr.modules.ConvASRDecoder
  feat_in: 32
  num_classes: {len(LABELS)}
  vocabulary: {LABELS}
optim: {{name: adamw, lr: 0.003}}
"""


def batches(lengths: Sequence[int]) -> torch.utils.data.DataLoader:
    """Two clips in each batch: a hum for each of four letters. The second clip is padded."""
    generator, items = torch.Generator().manual_seed(0), []
    for length in lengths:
        text = torch.randint(len(LABELS), (2, 4), generator=generator)
        pitch = (text + 1).repeat_interleave(-(-length // 4), dim=1)[:, :length]
        audio = torch.sin(0.2 * pitch * torch.arange(length)) + 0.1 * torch.randn(2, length, generator=generator)
        items.append((audio, torch.tensor([length, length - 800]), text, torch.tensor([4, 4])))
    return torch.utils.data.DataLoader(items, batch_size=None)


class Losses(pl.Callback):
    def __init__(self) -> None:
        self.values: list[float] = []

    def on_train_batch_end(self, trainer, module, outputs, *_) -> None:
        self.values.append(outputs["loss"].item())


def conformer_ctc(trainer: pl.Trainer) -> EncDecCTCModel:
    return EncDecCTCModel(OmegaConf.create(CONFIG), trainer=trainer)


def train(
    callbacks: Sequence[pl.Callback],
    lengths: Sequence[int],
    make_model: Callable[[pl.Trainer], pl.LightningModule] = conformer_ctc,
    **settings: Any,
) -> tuple[pl.LightningModule, list[float]]:
    """`settings` are the Trainer's, such as `strategy="ddp", devices=2`."""
    torch.manual_seed(0)
    losses = Losses()
    trainer = pl.Trainer(
        precision="bf16-mixed",
        callbacks=[*callbacks, losses],
        max_epochs=1,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **{"devices": 1, **settings},
    )
    model = make_model(trainer)
    trainer.fit(model, batches(lengths))
    return model, losses.values


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output", nargs="?", help="where to save the model; it loads without thunder_amp")
    output = parser.parse_args().output
    model, losses = train([ThunderAMP(modules=["encoder", "decoder"])], [8000] * 20)
    print("losses:", " ".join(f"{loss:.2f}" for loss in losses))
    if output:
        model.save_to(output)
