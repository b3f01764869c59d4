"""How close a predicted change of a whole model comes to what `ab` measures: python -m perf.prediction

One op is made three times as slow: in a variant of the captured config, and in the model. It needs transformers.
"""

import sys
import tempfile
from pathlib import Path

from runner import api
from runner.results.prediction import predictions_of

MODELS = Path(__file__).with_name("captured_models.yaml")
CODE = MODELS.with_suffix(".py")
SLOWED = [  # the model, its op, and the class that calls it
    ("distilgpt2", "addmm", "Conv1D"),
    ("distilgpt2", "linear", "Linear"),
    ("resnet18", "conv2d", "Conv2d"),
    ("resnet18", "max_pool2d", "MaxPool2d"),
    ("llama", "linear", "Linear"),
]
TARGET = 0.2


def meets_target(model: str, op: str, class_name: str, folder: Path) -> bool:
    storage = [f"output_dir={folder / 'outputs'}", "mlflow.enabled=false"]
    path = api.capture(api.Request(MODELS, [f"model={model}"]), folder / f"{model}_{op}.yaml").path
    variant = f"bench.{op}.variants.slow.call={CODE}:slow_{op}"
    (prediction,) = predictions_of(api.run(api.Request(path, [variant, *storage])).runs)
    (gain,) = prediction.gains
    predicted = 1 / prediction.speedup_of(gain)

    slow = [f"bench.{MODELS.stem}.module={CODE}:slowed", f"bench.{MODELS.stem}.init=[model,\"'{class_name}'\"]"]
    sides = [api.Request(MODELS, [f"model={model}", *own, *storage]) for own in ([], slow)]
    (verdict,) = api.ab(*sides, explain=False).verdicts
    miss = (predicted - 1) / (verdict.ratio - 1) - 1
    print(
        f"{model:11} {op:11} predicted {predicted:.2f}x  measured {verdict.ratio:.2f}x  off by {miss:+.0%}", flush=True
    )
    return abs(miss) <= TARGET


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        met = [meets_target(*slowed, Path(scratch)) for slowed in SLOWED]
    sys.exit(0 if all(met) else 1)
