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


def thrice(function):
    """The same work, three times over."""

    def repeated(*args, **kwargs):
        function(*args, **kwargs)
        function(*args, **kwargs)
        return function(*args, **kwargs)

    return repeated


def slowed(model: str, class_name: str) -> Logits:
    """A model in which the modules of one class take three times as long. Each of them is a single op."""
    logits = Logits(model)
    for module in logits.modules():
        if type(module).__name__ == class_name:
            module.forward = thrice(module.forward)
    return logits


def __getattr__(op: str):
    """The op of this name, three times as slow."""
    if not op.startswith("slow_"):
        raise AttributeError(op)
    return thrice(getattr(torch.ops.aten, op.removeprefix("slow_")).default)
