"""NeMo Automodel's fine-tune recipe in mixed precision. The YAML file turns compilation on; this opens the region.

pip install nemo-automodel==0.7.0
python examples/automodel_finetune.py [CONFIG]  # the recipe needs a GPU
"""

import sys
from pathlib import Path

import torch
from nemo_automodel.components.config.loader import load_yaml_config
from nemo_automodel.recipes.llm.train_ft import TrainFinetuneRecipeForNextTokenPrediction

CONFIG = Path(__file__).with_name("automodel.yaml")


class MixedPrecisionRecipe(TrainFinetuneRecipeForNextTokenPrediction):
    """The stock recipe never enters `torch.autocast`, so float32 weights would compute in float32."""

    def setup(self) -> None:
        super().setup()
        for part in self.model_parts:
            device = next(part.parameters()).device
            part.forward = torch.autocast(device.type, dtype=torch.bfloat16)(part.forward)


if __name__ == "__main__":
    recipe = MixedPrecisionRecipe(load_yaml_config(sys.argv[1] if len(sys.argv) > 1 else CONFIG))
    recipe.setup()
    recipe.run_train_validation_loop()
