"""The ThunderAMP callback, under both of Lightning's names."""

import importlib
import pickle

import hydra
import pytest
import thunder
import torch
import torchmetrics
from omegaconf import OmegaConf
from torch import nn

import thunder_amp
from tests.cache.support import WeightCasts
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


def count_casts(pl, stage, made, model=None, **settings):
    """Of one weight, in two epochs of four batches or in one evaluation."""
    model = model or make_model(pl)
    trainer = make_trainer(pl, [made], limit_val_batches=0 if stage == "fit" else None, **settings)
    with WeightCasts([model.encoder[0].weight]) as casts:
        getattr(trainer, stage)(model, batches())
    return casts.count


@pytest.mark.parametrize(
    ("stage", "cached", "uncached"), [("fit", 2, 8), ("validate", 1, 4), ("test", 1, 4), ("predict", 1, 4)]
)
def test_a_weight_is_cast_once_for_each_change(pl, stage, cached, uncached):
    assert count_casts(pl, stage, callback(), accumulate_grad_batches=4) == cached
    assert count_casts(pl, stage, callback(cache_enabled=False), accumulate_grad_batches=4) == uncached


@pytest.mark.parametrize("place", ["step", "module", "plugin"])
def test_the_users_own_region_can_turn_the_cache_off(pl, place):
    model, uncached = make_model(pl), torch.autocast("cpu", cache_enabled=False)

    class Uncached(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", cache_enabled=False):
                return super().forward(x)

    class Plugin(pl.plugins.MixedPrecision):
        def autocast_context_manager(self):
            return uncached

    if place == "step":
        model.predict_step = uncached(model.forward)
    elif place == "module":
        model.encoder = Uncached(*model.encoder)
    settings = {"plugins": [Plugin("bf16-mixed", "cpu")], "precision": None} if place == "plugin" else {}
    assert count_casts(pl, "predict", callback(), model, **settings) == 4


def test_other_code_sees_the_region_that_the_trainer_opened(pl):
    seen = []
    for callbacks in ([], [callback("encoder")]):
        model = make_model(pl)
        model.heads[0].register_forward_hook(lambda *_: seen.append(torch.is_autocast_cache_enabled()))
        trainer = make_trainer(pl, callbacks, limit_predict_batches=1)
        trainer.predict(model, batches())
    assert seen[0] == seen[1]
    pickle.dumps(trainer.precision_plugin)  # as ddp_spawn does


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_round_a_compiled_module(pl, reentrant):
    results = []
    for callbacks in ([], [callback("heads")]):
        model = make_model(pl)
        type(model).forward = lambda self, batch: torch.utils.checkpoint.checkpoint(
            self.heads[0], self.encoder(batch[0]), use_reentrant=reentrant
        )
        make_trainer(pl, callbacks, max_epochs=1, limit_val_batches=0).fit(model, batches())
        results.append(dict(model.state_dict()))
    assert_same(*results)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("place", ["round it", "twice round it", "round a region without the cache"])
def test_a_checkpoint_keeps_the_cache(pl, place, reentrant):
    def checkpointed(fn):
        return lambda x: torch.utils.checkpoint.checkpoint(fn, x, use_reentrant=reentrant)

    def forward(self, batch):
        encoder = {
            "round it": checkpointed(self.encoder),
            "twice round it": checkpointed(checkpointed(self.encoder)),
        }.get(place, checkpointed(torch.autocast("cpu", cache_enabled=False)(self.encoder.forward)))
        return checkpointed(self.heads[0])(encoder(batch[0].requires_grad_()))

    model = make_model(pl)
    type(model).forward = forward
    casts = count_casts(pl, "fit", callback(["encoder", "heads.0"]), model, accumulate_grad_batches=4)
    assert casts == (16 if "without" in place else 2)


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
    callback(modules).on_train_start(None, model)
    assert compiled_paths(model) == paths


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_default_leaves_metrics_and_what_other_compilers_have(pl):
    model = make_model(pl)
    model.scripted, model.wrapped = torch.jit.script(nn.Linear(2, 2)), torch.compile(nn.Linear(2, 2))
    model.heads[0].compile()
    model.metric = torchmetrics.MeanMetric()
    model.metric.network = nn.Linear(2, 2)
    callback().on_train_start(None, model)
    assert compiled_paths(model) == ["encoder", "heads.1"]
    with pytest.raises(thunder_amp.UnsupportedError, match="TorchScript"):
        callback("scripted").on_train_start(None, model)


@pytest.mark.filterwarnings("error::thunder_amp.FallbackWarning", "ignore::DeprecationWarning")
def test_the_summary_before_training_and_torchscript_after_it(pl):
    model, x = make_model(pl), torch.randn(2, 4)
    model.example_input_array = ((x,),)
    make_trainer(pl, [callback()], max_epochs=1, enable_model_summary=True).fit(model, batches(), batches())
    assert thunder.compile_stats(model.encoder).calls == len(model.seen)
    assert_same(torch.jit.script(nn.Sequential(model.encoder).eval())(x), model.encoder(x))


def test_modules_made_in_configure_model_are_found(pl):
    model = make_model(pl)
    late = model._modules.pop("encoder")
    type(model).configure_model = lambda self: self.add_module("encoder", late)
    make_trainer(pl, [callback("encoder")], max_steps=1, limit_val_batches=0).fit(model, batches())
    assert thunder.compile_stats(model.encoder).calls == 1


@pytest.mark.parametrize("options", [{}, {"dynamic": None}, {"weight_cache": "Region"}, {"policy": {"encoder": "f32"}}])
def test_a_later_stage_keeps_the_compiled_modules(pl, options):
    model, amp = make_model(pl), callback("encoder", **options)
    amp.on_train_start(None, model)
    compiled = model.encoder
    amp.on_test_start(None, model)
    assert model.encoder is compiled


def test_mistakes_are_named(pl):
    with pytest.raises(ValueError, match="'encodr' matches no submodule of Model. Near ones: encoder"):
        make_trainer(pl, [callback(["encodr"])]).predict(make_model(pl), batches())
    with pytest.raises(ValueError, match="'encoder.9' matches no module"):
        make_trainer(pl, [callback(policy={"encoder.9": "fp32"})]).predict(make_model(pl), batches())
    with pytest.raises(TypeError, match="Did you mean 'weight_cache'"):
        ThunderAMP(weight_cach="auto")
    with pytest.raises(ValueError, match="'fp33', given for 'encoder'"):
        ThunderAMP(policy={"encoder": "fp33"})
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
