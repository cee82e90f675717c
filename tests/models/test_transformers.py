"""Hugging Face models, compiled whole and with no patch, against eager."""

import pytest
import thunder
import torch

import thunder_amp
from tests.helpers import ROUNDED, assert_like_eager, assert_same, regions, unfused
from tests.models.zoo import MODELS, text

pytestmark = pytest.mark.filterwarnings(
    "error::thunder_amp.UnguardedValueWarning", "error::thunder_amp.CompilationLimitWarning"
)
QUICK = ("gpt2", "resnet")


def named(*names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]


def step(model, compiled, batch, **options):
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        output = compiled(**batch, **options)
    output.loss.backward()
    tensors = {key: value for key, value in output.items() if isinstance(value, (torch.Tensor, tuple))}
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    return type(output), tensors, grads, {name: buffer.clone() for name, buffer in model.named_buffers()}


@pytest.mark.parametrize("name", named(*MODELS))
def test_training_then_evaluation(name):
    build, make_batch = MODELS[name]

    def scenario(jit):
        model = build().train()
        compiled = jit(model)
        steps = [step(model, compiled, make_batch()) for _ in range(2)]
        compiled.eval()
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            return steps, compiled(**make_batch()).logits

    assert_like_eager(scenario, tolerance=ROUNDED)


@pytest.mark.parametrize("name", named("gpt2", "llama", "t5", "vit"))
def test_hidden_states(name):
    build, make_batch = MODELS[name]

    def scenario(jit):
        model = build()
        compiled = jit(model)
        return [step(model, compiled, make_batch(), output_hidden_states=wanted) for wanted in (True, True, False)]

    assert_like_eager(scenario, tolerance=ROUNDED)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", named("gpt2", "lora", "t5"))
def test_gradient_checkpointing(name, reentrant):
    build, make_batch = MODELS[name]

    def scenario(jit):
        model = build().train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        compiled = jit(model)
        return [step(model, compiled, make_batch()) for _ in range(2)]

    assert_like_eager(scenario, tolerance=ROUNDED)


@pytest.mark.parametrize("name", named("gpt2", "llama", "lora", "t5", "whisper"))
def test_generation_with_a_key_value_cache(name):
    build, make_batch = MODELS[name]
    made = []

    def scenario(jit):
        made.append(jit(build().eval()))
        batch = {key: value for key, value in make_batch().items() if key != "labels"}
        with torch.autocast("cpu", torch.bfloat16):
            output = made[-1].generate(
                **batch,
                min_new_tokens=12,
                max_new_tokens=12,
                do_sample=False,
                return_dict_in_generate=True,
                output_logits=True,
            )
        return output.sequences, output.logits

    assert_like_eager(scenario, tolerance=ROUNDED)
    assert thunder.cache_misses(made[-1]) <= 4
    assert thunder.cache_hits(made[-1]) >= 8


@pytest.mark.parametrize("name", named("gpt2", "llama", "bert", "t5"))
def test_random_lengths_compile_twice(name):
    made = []

    def scenario(jit):
        model = MODELS[name][0]().train()
        made.append(jit(model))
        return [step(model, made[-1], text(length)) for length in (7, 11, 5, 19, 8, 30, 13)]

    assert_like_eager(scenario, tolerance=ROUNDED)
    assert thunder.cache_misses(made[-1]) == 2


@pytest.mark.slow
def test_fused_training_step():
    made = []

    def scenario(jit):
        model = MODELS["llama"][0]().train()
        made.append(jit(model))
        return step(model, made[-1], text())

    assert_like_eager(scenario, thunder_amp.jit, ROUNDED)
    assert regions(thunder.last_traces(made[-1])[-1]) and regions(thunder.last_backward_traces(made[-1])[-1])


@pytest.mark.slow
def test_prompts_of_many_lengths_with_a_static_cache():
    made = []

    def scenario(jit):
        made.append(jit(MODELS["llama"][0]().eval()))
        options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
        return [made[-1].generate(torch.randint(3, 50, (1, n)), **options) for n in (5, 7, 9, 12, 13, 17, 20, 23)]

    assert_like_eager(scenario)
    assert thunder.cache_misses(made[-1]) <= 4


@pytest.mark.slow
def test_the_warm_up_of_a_server_covers_other_sizes():
    model = MODELS["llama"][0]().eval()
    compiled = unfused(model, dynamic=True)

    def answer(model, prompts):
        return model.generate(prompts, attention_mask=torch.ones_like(prompts), min_new_tokens=3, max_new_tokens=3)

    answer(compiled, torch.randint(3, 50, (2, 9)))
    with torch.compiler.set_stance("fail_on_recompile"):
        for prompts in (torch.randint(3, 50, size) for size in ((3, 3), (2, 20), (5, 2))):
            assert_same(*(torch.manual_seed(0) and answer(x, prompts) for x in (compiled, model)))
    assert thunder.cache_misses(compiled) == 2
