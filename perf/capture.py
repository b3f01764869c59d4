"""How close the sum of a captured config's parts comes to its whole call: python -m perf.capture [NAME...]

It needs transformers, and downloads distilgpt2.
"""

import sys
import tempfile
from pathlib import Path

from runner import api
from runner.results.prediction import predictions_of

MODELS = Path(__file__).with_name("captured_models.yaml")
LLAMA_CLASSES = ("LlamaRMSNorm", "LlamaMLP")
CAPTURES = {
    "distilgpt2": (["model=distilgpt2"], ()),
    "resnet18": (["model=resnet18"], ()),
    "llama": (["model=llama"], ()),
    "llama-modules": (["model=llama"], LLAMA_CLASSES),
    "llama-backward": (["model=llama", "autograd=backward"], ()),
    "llama-full-modules": (["model=llama", "autograd=full"], LLAMA_CLASSES),
    "resnet18-backward": (["model=resnet18", "autograd=backward"], ()),
}
TARGET = 0.25


def meets_target(name: str, folder: Path) -> bool:
    overrides, classes = CAPTURES[name]
    path = api.capture(api.Request(MODELS, overrides), folder / f"{name}.yaml", modules=classes).path
    finished = api.run(api.Request(path, [f"output_dir={folder / 'outputs'}", "mlflow.enabled=false"]))
    (prediction,) = predictions_of(finished.runs)
    n_ok = sum(result.status == "ok" for result in finished.results)
    ratio = prediction.sum_us / prediction.whole_us if prediction.whole_us else 0.0
    # On a busy machine the whole call waits for a core, and the median of a short op does not.
    own_us = [
        result.metrics.get("time_own_us", 0) * int(str(result.axes.get("calls", 1))) for result in finished.results
    ]
    print(
        f"{name:20} {len(path.read_text().splitlines()):4} lines  {n_ok} of {len(finished.results)} cases ok  "
        f"whole {(prediction.whole_us or 0) / 1e3:.1f} ms  sum {prediction.sum_us / 1e3:.1f} ms  {ratio:.0%}  "
        f"without waits for a core {sum(own_us[1:]) / (own_us[0] or 1):.0%}",
        flush=True,
    )
    return n_ok == len(finished.results) and abs(ratio - 1) <= TARGET


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        met = [meets_target(name, Path(scratch)) for name in sys.argv[1:] or CAPTURES]
    sys.exit(0 if all(met) else 1)
