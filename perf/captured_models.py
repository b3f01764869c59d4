"""The three models that perf/capture.py captures. distilgpt2 is downloaded, and the others have random weights."""

import torch
import transformers


class Logits(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.options = {"use_cache": False}
        if name == "distilgpt2":
            self.model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        elif name == "llama":
            sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4, "vocab_size": 8000}
            config = transformers.LlamaConfig(num_attention_heads=8, num_key_value_heads=4, **sizes)
            self.model = transformers.LlamaForCausalLM(config)
        else:
            sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
            config = transformers.ResNetConfig(layer_type="basic", **sizes)
            self.model, self.options = transformers.ResNetForImageClassification(config), {}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x, **self.options).logits


def get_inputs(model: str) -> list[torch.Tensor]:
    return [torch.randn(4, 3, 224, 224) if model == "resnet18" else torch.randint(8000, (1, 128))]
