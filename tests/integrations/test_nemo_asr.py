"""The real nemo-toolkit: the Conformer-CTC of examples/nemo_asr.py."""

import random
import subprocess
import sys

import pytest
import thunder
import torch

from examples.nemo_asr import batches, train
from tests.helpers import regions
from thunder_amp.lightning import ThunderAMP

pytestmark = pytest.mark.slow

RESTORE = """
import sys
sys.modules["thunder_amp"] = sys.modules["thunder"] = None  # importing either now raises
import torch
from nemo.collections.asr.models import EncDecCTCModel

model = EncDecCTCModel.restore_from(sys.argv[1], map_location="cpu").eval()
audio, lengths, want = torch.load(sys.argv[2])
torch.testing.assert_close(model(input_signal=audio, input_signal_length=lengths)[0], want)
"""


def test_random_lengths_train_as_in_eager_and_the_model_restores_without_us(tmp_path):
    lengths = random.Random(0).sample(range(6000, 16000), 24)
    eager, want = train([], lengths)
    model, got = train([ThunderAMP(names, executors=["torch"]) for names in (None, "preprocessor")], lengths)
    names = [name for name, child in model.named_children() if thunder.compile_stats(child)]
    assert names == ["preprocessor", "encoder", "decoder"]
    assert got == pytest.approx(want, rel=0.02) and got[-1] < got[0] / 2
    for name in names:
        stats = thunder.compile_stats(getattr(model, name))
        assert stats.calls == len(lengths) and stats.cache_misses <= 4, (name, stats.recompilations)

    audio, sizes, *_ = next(iter(batches([8000])))
    eager.load_state_dict(model.state_dict())
    with torch.no_grad():
        log_probs = eager.eval()(input_signal=audio, input_signal_length=sizes)[0]
    files = [str(tmp_path / name) for name in ("model.nemo", "expected.pt")]
    model.save_to(files[0])
    torch.save([x.clone() for x in (audio, sizes, log_probs)], files[1])  # without the types that NeMo attaches
    subprocess.run([sys.executable, "-c", RESTORE, *files], check=True)


def test_with_fused_kernels():
    _, want = train([], [8000] * 6)
    model, got = train([ThunderAMP("encoder.layers.*.feed_forward1")], [8000] * 6)
    assert got == pytest.approx(want, rel=0.02)
    assert regions(thunder.last_traces(model.encoder.layers[0].feed_forward1)[-1])
