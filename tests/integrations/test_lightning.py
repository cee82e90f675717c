"""The ThunderAMP callback, under both of Lightning's names."""

import importlib
import pickle

import hydra
import pytest
import thunder
import torch
from omegaconf import OmegaConf
from torch import nn

from tests.helpers import assert_same
from thunder_amp.lightning import ThunderAMP

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def callback(*args, **options):
    return ThunderAMP(*args, executors=["torch"], **options)


def make_model(pl):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 8))
            self.heads = nn.ModuleList([nn.Linear(8, 3), nn.Linear(8, 3)])
            self.loss, self.seen = nn.CrossEntropyLoss(), []

        def forward(self, batch):
            h = self.encoder(batch[0])
            return self.heads[0](h) + self.heads[1](h)

        def training_step(self, batch):
            logits = self(batch)
            loss = self.loss(logits, batch[1])
            self.seen.append((logits.detach(), loss.detach()))
            return loss

        validation_step = test_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    torch.manual_seed(0)
    return Model()


def batches():
    generator = torch.Generator().manual_seed(1)
    data = torch.randn(16, 4, generator=generator), torch.randint(3, (16,), generator=generator)
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), batch_size=4)


def make_trainer(pl, callbacks, precision="bf16-mixed", **settings):
    if precision == "16-mixed":  # on a CPU, Lightning would turn the bare string into bf16-mixed
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)  # large enough to overflow, and so skip a step
        settings["plugins"], precision = [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)], None
    return pl.Trainer(
        accelerator="cpu", precision=precision, callbacks=callbacks, **{"max_epochs": 2, **QUIET, **settings}
    )


def compiled_paths(model):
    return [path for path, module in model.named_modules() if thunder.compile_stats(module) is not None]


@pytest.fixture
def pl():
    return importlib.import_module("lightning.pytorch")


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)])
def test_every_stage_gives_eagers_results(package, precision, dtype):
    pl, results = importlib.import_module(package), []
    for callbacks in ([], [callback()]):
        model = make_model(pl)
        trainer = make_trainer(pl, callbacks, precision, accumulate_grad_batches=2, gradient_clip_val=0.5)
        trainer.fit(model, batches(), batches())
        trainer.validate(model, batches(), verbose=False)
        trainer.test(model, batches(), verbose=False)
        results.append((trainer.predict(model, batches()), model.seen, dict(model.state_dict())))
    assert_same(results[1], results[0])
    assert results[1][0][0].dtype is dtype
    stats = thunder.compile_stats(model.encoder)
    assert stats.calls == len(model.seen) + 4 and stats.cache_misses <= 3


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_a_stage_needs_no_fit_before_it(pl, stage):
    model = make_model(pl)
    getattr(make_trainer(pl, [callback("encoder")]), stage)(model, batches())
    assert thunder.compile_stats(model.encoder).calls == 4


@pytest.mark.parametrize(
    ("modules", "paths"),
    [
        (None, ["encoder", "heads.0", "heads.1"]),
        (["heads"], ["heads.0", "heads.1"]),
        (["encoder.[03]", "loss"], ["encoder.0", "encoder.3", "loss"]),
        (["encoder.0", "enc*"], ["encoder"]),
    ],
)
def test_which_modules_are_compiled(pl, modules, paths):
    model = make_model(pl)
    callback(modules).on_fit_start(None, model)
    assert compiled_paths(model) == paths


def test_modules_made_in_configure_model_are_found(pl):
    model = make_model(pl)
    late = model._modules.pop("encoder")
    type(model).configure_model = lambda self: self.add_module("encoder", late)
    make_trainer(pl, [callback("encoder")], max_steps=1, limit_val_batches=0).fit(model, batches())
    assert thunder.compile_stats(model.encoder).calls == 1


def test_mistakes_are_named(pl):
    with pytest.raises(ValueError, match="'encodr' matches no submodule of Model. Near ones: encoder"):
        make_trainer(pl, [callback(["encodr"])]).predict(make_model(pl), batches())
    with pytest.raises(ValueError, match="'encoder.9' matches no module"):
        make_trainer(pl, [callback(policy={"encoder.9": "fp32"})]).predict(make_model(pl), batches())
    with pytest.raises(TypeError, match="Did you mean 'weight_cache'"):
        ThunderAMP(weight_cach="auto")
    with pytest.raises(ValueError, match="one or more paths"):
        ThunderAMP([])


def test_a_module_that_never_runs_compiled_is_reported(pl):
    model = make_model(pl)
    model.spare = nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="ThunderAMP: spare never ran compiled"):
        make_trainer(pl, [callback(["heads.0", "spare"])], max_steps=1, limit_val_batches=0).fit(model, batches())


def test_a_checkpoint_resumes_with_or_without_the_callback(pl, tmp_path):
    results = []
    for first, second in (([], []), ([callback()], []), ([], [callback()])):
        trainer = make_trainer(pl, first, max_epochs=1, limit_val_batches=0)
        trainer.fit(make_model(pl), batches())
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        model = make_model(pl)
        make_trainer(pl, second, limit_val_batches=0).fit(model, batches(), ckpt_path=tmp_path / "last.ckpt")
        results.append(dict(model.state_dict()))
        assert len(model.seen) == 4
    assert_same(results[1:], [results[0]] * 2)


def test_from_a_hydra_config(pl):
    config = """
    _target_: thunder_amp.lightning.ThunderAMP
    modules: [encoder, heads.*]
    executors: [torch]
    policy: {heads.1: float32, "3": float16}
    """
    made = pickle.loads(pickle.dumps(hydra.utils.instantiate(OmegaConf.create(config))))  # as ddp_spawn does
    model = make_model(pl)
    made.on_predict_start(None, model)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        h = model.encoder(torch.randn(2, 4))
        dtypes = [h.dtype, *(head(h).dtype for head in model.heads)]
    assert dtypes == [torch.float16, torch.bfloat16, torch.float32]
