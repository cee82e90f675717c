"""What the release 064c7fd saved still loads. Pickles name private modules, so a move of files can break them."""

from pathlib import Path

import torch

import thunder_amp


def test_a_compiled_module_and_a_policy():
    saved = torch.load(Path(__file__).with_name("saved_at_064c7fd.pt"), weights_only=False)
    with torch.autocast("cpu"):
        torch.testing.assert_close(saved["model"](saved["x"]), saved["y"], rtol=1e-2, atol=1e-2)
    assert thunder_amp.explain(saved["model"]).calls
    assert saved["policy"] == thunder_amp.Policy({"2": "fp32", torch.nn.LayerNorm: torch.float32})
