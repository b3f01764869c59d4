"""distilgpt2, as perf/speed.py measures it with kernrig and perf/baselines.py with a plain script."""

import torch
from transformers import AutoModelForCausalLM

LENGTHS = (16, 32, 64, 128)


class Logits(torch.nn.Module):
    def __init__(self, attention: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation=attention)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=False).logits


def get_inputs(length: int) -> list[torch.Tensor]:
    return [torch.randint(50257, (1, length))]
