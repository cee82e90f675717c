"""Many of transformers' architectures, tiny, are traced whole and train with eager's gradients."""

import pytest
import torch
import transformers as hf

from tests.helpers import ROUNDED, assert_like_eager, gradients_by_module
from tests.models.shrinking import VOCABULARY, shrunk

pytestmark = pytest.mark.slow

CAUSAL = """
    afmoe apertus arcee bart big_bird biogpt bitnet blenderbot bloom codegen cohere cohere2 cpmant ctrl diffllama doge
    electra ernie4_5_moe exaone4 falcon falcon_h1 falcon_mamba gemma gemma3_text glm4 glm4_moe gpt_bigcode gpt_neox
    gpt_oss gptj granite granitemoe jetmoe lfm2 llama4_text marian mbart minimax mistral mixtral modernbert-decoder
    moshi mpt nemotron_h olmo2 olmoe openai-gpt pegasus persimmon phi phi3 phimoe prophetnet qwen2 qwen2_moe qwen3_moe
    roberta roformer rwkv smollm3 stablelm starcoder2 trocr xglm xlnet
""".split()
MASKED = "albert convbert distilbert fnet layoutlm mobilebert modernbert mpnet nystromformer squeezebert tapas".split()
SEQ2SEQ = "mt5 umt5".split()


@pytest.mark.parametrize(
    ("auto_class", "architecture"),
    [
        *(pytest.param(hf.AutoModelForCausalLM, name, id=name) for name in CAUSAL),
        *(pytest.param(hf.AutoModelForMaskedLM, name, id=name) for name in MASKED),
        *(pytest.param(hf.AutoModelForSeq2SeqLM, name, id=name) for name in SEQ2SEQ),
    ],
)
def test_a_training_step(auto_class, architecture):
    def scenario(jit):
        model, ids = shrunk(auto_class, architecture).train(), torch.randint(3, VOCABULARY, (2, 8))
        with torch.autocast("cpu"):
            loss = jit(model, fullgraph=True)(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss
        loss.backward()
        return loss, gradients_by_module(model)

    assert_like_eager(scenario, tolerance=ROUNDED)
