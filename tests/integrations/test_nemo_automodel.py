"""The real fine-tune recipe of nemo-automodel, with examples/automodel.yaml. The ranks of FSDP2 run this file."""

import os
import sys
import warnings

import pytest
import thunder
import torch
from nemo_automodel.components.config.loader import load_yaml_config
from nemo_automodel.recipes.llm.train_ft import TrainFinetuneRecipeForNextTokenPrediction as StockRecipe

import thunder_amp
from examples.automodel_finetune import CONFIG, MixedPrecisionRecipe
from tests.helpers import autocast_trace, casts, regions
from tests.integrations.processes import run_in_two_processes, write_result

pytestmark = pytest.mark.slow

FSDP2 = {"distributed.strategy": "fsdp2", "compile.enabled": False, "step_scheduler.global_batch_size": 4}
FSDP2 |= {"model.torch_dtype": "bfloat16", "model.config.num_hidden_layers": 2, "dataset.num_sentences": 24}


def stay_on_the_cpu(monkeypatch):
    """The recipe asks CUDA for its device and its memory statistics, whether or not there is a GPU."""

    class Torch:
        def device(self, kind, *index):
            return torch.device("cpu") if kind == "cuda" else torch.device(kind, *index)

        def __getattr__(self, name):
            return getattr(torch, name)

    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda *_: 0)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    monkeypatch.setattr(sys.modules["nemo_automodel._transformers.auto_model"], "torch", Torch())


def train(changes, recipe_class=MixedPrecisionRecipe, prepare=None):
    config = load_yaml_config(CONFIG)
    for key, value in changes.items():
        config.set_by_dotted(key, value)
    recipe = recipe_class(config)
    recipe.setup()
    if prepare:
        recipe.model_parts[0] = prepare(recipe.model_parts[0])
    recipe.dist_env.device = torch.device("cpu")
    losses, step = [], recipe._run_train_optim_step

    def recorded_step(*args, **kwargs):
        result = step(*args, **kwargs)
        losses.append(float(result.metrics["loss"]))
        return result

    recipe._run_train_optim_step = recorded_step
    recipe.run_train_validation_loop()
    return recipe.model_parts[0], losses


def test_the_recipe_trains_in_bfloat16_with_eagers_losses(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    stay_on_the_cpu(monkeypatch)
    with torch.compiler.set_stance("force_eager"):  # Automodel compiles its RMSNorm with Inductor
        _, want = train({"compile.enabled": False})
    model, got = train({"compile.options.executors": ["torch"]})
    assert len(got) == 6 and got == pytest.approx(want, rel=1e-3)
    graphs = thunder_amp.last_graphs(model)
    made = [cast for graph in graphs for cast in casts(autocast_trace(graph).bound_symbols)]
    assert sum(cast.output.meta.dtype is torch.bfloat16 and "weight" in cast.args[0].name for cast in made) == 8
    assert all(thunder.cache_misses(graph) == 1 for graph in graphs) and all(map(thunder.cache_hits, graphs))


def with_policy(model):
    model = thunder_amp.jit(model, policy={"model.layers.1.mlp": "fp32"}, executors=["torch"])
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    return model


def assert_the_reports_find_no_fault(model):
    ids = torch.arange(24).view(2, 12)
    verdict, report = thunder_amp.check(model, input_ids=ids), thunder_amp.find_overflow(model, input_ids=ids)
    assert verdict.ok and report.ok, (verdict, report)
    assert {c.name for c in verdict.comparisons if c.kind == "gradient"} == dict(model.named_parameters()).keys()


def train_sharded():
    with torch.compiler.set_stance("force_eager"):
        _, want = train(FSDP2, StockRecipe)
    assert len(want) == 6

    torch.compiler.set_default_backend("thunder_amp")
    model, got = train({**FSDP2, "distributed.enable_compile": True}, StockRecipe)
    torch.compiler.set_default_backend(None)
    assert got == pytest.approx(want, rel=5e-3)
    for layer in model.model.layers:
        assert any(regions(thunder.last_traces(graph)[-1]) for graph in thunder_amp.last_graphs(layer))
    assert "model.layers.*.mlp.up_proj" in str(thunder_amp.explain(model))
    assert_the_reports_find_no_fault(model)

    model, got = train(FSDP2, StockRecipe, with_policy)
    assert got == pytest.approx(want, rel=5e-3)
    traces = [thunder.last_traces(layer)[-1] for layer in model.model.layers]
    products = [[op.output.meta.dtype for op in trace.ops if op.sym.name == "mm"] for trace in traces]
    assert [(dtypes.count(torch.bfloat16), dtypes.count(torch.float32)) for dtypes in products] == [(7, 0), (4, 3)]
    assert_the_reports_find_no_fault(model)
    return got


def test_fsdp2_with_bfloat16_weights_in_two_processes(tmp_path, pytestconfig):
    first, second = run_in_two_processes("tests.integrations.test_nemo_automodel", tmp_path, pytestconfig.rootpath)
    assert first == second


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    stay_on_the_cpu(pytest.MonkeyPatch())
    warnings.simplefilter("error", thunder_amp.FallbackWarning)
    write_result(train_sharded())
