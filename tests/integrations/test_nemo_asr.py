"""The real nemo-toolkit: the Conformer-CTC of examples/nemo_asr.py. The ranks of DDP run this file."""

import random
import subprocess
import sys
import warnings

import pytest
import thunder
import torch
from nemo.collections.asr.models import EncDecRNNTModel
from omegaconf import OmegaConf

import thunder_amp
from examples.nemo_asr import CONFIG, LABELS, batches, conformer_ctc, train
from tests.helpers import regions
from tests.integrations.processes import run_in_two_processes, write_result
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


LENGTHS = [8000, 9000, 7000, 9500, 8400, 6100]
TRANSDUCER = f"""
model_defaults: {{enc_hidden: 32, pred_hidden: 16, joint_hidden: 16}}
decoder:
  _target_: nemo.collections.asr.modules.RNNTDecoder
  prednet: {{pred_hidden: 16, pred_rnn_layers: 1}}
joint:
  _target_: nemo.collections.asr.modules.RNNTJoint
  fuse_loss_wer: true
  fused_batch_size: 1
  jointnet: {{joint_hidden: 16, activation: relu}}
decoding: {{strategy: greedy_batch, greedy: {{max_symbols: 2}}}}
loss: {{loss_name: pytorch}}
labels: {LABELS}
"""


def conformer_transducer(trainer):
    return EncDecRNNTModel(OmegaConf.create({**OmegaConf.create(CONFIG), **OmegaConf.create(TRANSDUCER)}), trainer)


def compiled_parts(module):
    return list(thunder.compile_stats(module).last_split.compiled)


def test_a_transducer_whose_joint_works_out_the_loss():
    _, want = train([], LENGTHS, conformer_transducer)
    with pytest.warns(thunder_amp.FallbackWarning, match="RNNTJoint runs eagerly"):
        model, got = train([ThunderAMP(executors=["torch"])], LENGTHS, conformer_transducer)
    assert got == pytest.approx(want, rel=0.02)
    assert not any(thunder.compile_stats(part).eager_calls for part in (model.encoder, model.decoder))
    assert {"enc", "pred", "joint_net"} <= set(compiled_parts(model.joint))


def test_the_preprocessor_where_cuda_is_visible(monkeypatch):
    """There it reads a tensor's value, to check the lengths."""
    model, (audio, lengths, *_) = conformer_ctc(None).eval(), next(iter(batches([8000])))
    compiled = thunder_amp.jit(model.preprocessor, executors=["torch"])
    compiled(input_signal=audio, length=lengths)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with pytest.warns(thunder_amp.FallbackWarning, match="features.py"):
        got = compiled(input_signal=audio, length=lengths)
    torch.testing.assert_close(got, model.preprocessor(input_signal=audio, length=lengths))
    with pytest.raises(ValueError, match="a tensor of length 1"):
        compiled(input_signal=audio, length=torch.tensor([8000, 170]))


def with_synchronized_batch_norm(trainer):
    return torch.nn.SyncBatchNorm.convert_sync_batchnorm(conformer_ctc(trainer))


def test_synchronized_batch_norm_in_one_process():
    """In several, torch runs it on GPUs only."""
    _, want = train([], LENGTHS[:3], with_synchronized_batch_norm)
    model, got = train([ThunderAMP(executors=["torch"])], LENGTHS[:3], with_synchronized_batch_norm)
    assert got == pytest.approx(want, rel=0.02) and thunder.compile_stats(model.encoder).calls == 3
    assert isinstance(model.encoder.layers[0].conv.batch_norm, torch.nn.SyncBatchNorm)


def train_with_ddp():
    settings = {"strategy": "ddp", "devices": 2, "accelerator": "cpu"}
    _, want = train([], LENGTHS * 2, **settings)
    with warnings.catch_warnings(record=True) as seen:
        model, got = train([ThunderAMP(executors=["torch"])], LENGTHS * 2, **settings)
    told = [str(warning.message) for warning in seen if warning.category is thunder_amp.FallbackWarning]
    return {"want": want, "got": got, "parts": compiled_parts(model.encoder), "told": told}


def test_ddp_in_two_processes(tmp_path, pytestconfig):
    """With a process group the encoder all-reduces its input's length and reads it, so its own code runs eagerly."""
    results = run_in_two_processes("tests.integrations.test_nemo_asr", tmp_path, pytestconfig.rootpath)
    for result in results:
        assert len(result["got"]) == 6 and result["got"] == pytest.approx(result["want"], rel=0.02)
        assert {"pre_encode", "layers.0"} <= set(result["parts"])
        assert len(result["told"]) == 1 and "conformer_encoder.py" in result["told"][0]
    assert results[0]["got"] != results[1]["got"]


if __name__ == "__main__":
    write_result(train_with_ddp())
