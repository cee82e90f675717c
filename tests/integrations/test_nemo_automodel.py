"""The real fine-tune recipe of nemo-automodel, with examples/automodel.yaml."""

import sys

import pytest
import thunder
import torch
from nemo_automodel.components.config.loader import load_yaml_config

import thunder_amp
from examples.automodel_finetune import CONFIG, MixedPrecisionRecipe
from tests.helpers import autocast_trace, casts

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, tmp_path):
    """The recipe asks CUDA for its device and its memory statistics, whether or not there is a GPU."""

    class Torch:
        def device(self, kind, *index):
            return torch.device("cpu") if kind == "cuda" else torch.device(kind, *index)

        def __getattr__(self, name):
            return getattr(torch, name)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda *_: 0)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    monkeypatch.setattr(sys.modules["nemo_automodel._transformers.auto_model"], "torch", Torch())


def train(**changes):
    config = load_yaml_config(CONFIG)
    for key, value in changes.items():
        config.set_by_dotted(f"compile.{key}", value)
    recipe = MixedPrecisionRecipe(config)
    recipe.setup()
    recipe.dist_env.device = torch.device("cpu")
    losses, step = [], recipe._run_train_optim_step

    def recorded_step(*args, **kwargs):
        result = step(*args, **kwargs)
        losses.append(float(result.metrics["loss"]))
        return result

    recipe._run_train_optim_step = recorded_step
    recipe.run_train_validation_loop()
    return recipe.model_parts[0], losses


def test_the_recipe_trains_in_bfloat16_with_eagers_losses():
    with torch.compiler.set_stance("force_eager"):  # Automodel compiles its RMSNorm with Inductor
        _, want = train(enabled=False)
    model, got = train(**{"options.executors": ["torch"]})
    assert len(got) == 6 and got == pytest.approx(want, rel=1e-3)
    graphs = thunder_amp.last_graphs(model)
    made = [cast for graph in graphs for cast in casts(autocast_trace(graph).bound_symbols)]
    assert sum(cast.output.meta.dtype is torch.bfloat16 and "weight" in cast.args[0].name for cast in made) == 8
    assert all(thunder.cache_misses(graph) == 1 for graph in graphs) and all(map(thunder.cache_hits, graphs))
