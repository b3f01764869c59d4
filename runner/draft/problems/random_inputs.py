"""The Python that makes a `random` input. SOL-ExecBench's values follow from a tensor's name and description."""

import re

from runner.importers.problems.schema import TensorSpec

_PLAIN = "harness.random({shape}, {dtype}, device)"
_SOFTMAX = "torch.randn({shape}, device=device).softmax(-1).to({dtype})"
_BINARY = "torch.randint(0, 2, {shape}, device=device).to({dtype})"
# The first pattern that fits a name counts.
_BY_NAME = {
    r"(x|text|aspect_ratio|drop|attention)_mask": _BINARY,
    r"cos|cos_cached|rope_cos": "harness.angles({shape}, device).cos().to({dtype})",
    r"sin|sin_cached|rope_sin": "harness.angles({shape}, device).sin().to({dtype})",
    r"(.*_)?(r?std|var)\d*|variance\d*|.*_variance": f"{_PLAIN}.abs() + 0.1",
    r"A": "harness.uniform({shape}, {dtype}, device, -1, -0.001)",
    r"A_log": "harness.uniform({shape}, {dtype}, device, -5, -1)",
    r"A_cumsum": "harness.uniform({shape}, {dtype}, device, -0.1, 0).cumsum(-1)",
    r"g": "harness.uniform({shape}, {dtype}, device, -5, 0)",
    r"(attn|attention|routing)_weights": _SOFTMAX,
}
_MATRIX = r"(weight|.*_(weights?|projs?|weight_matrix))\d*"
_SAYS_BINARY = r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked"


def _unless_causal(name: str, description: str, rank: int) -> str:
    if name.endswith("_mask") and re.search(_SAYS_BINARY, description):
        return _BINARY
    if code := next((code for names, code in _BY_NAME.items() if re.fullmatch(names, name)), None):
        return code
    if "softmax" in description and "output" in description:
        return _SOFTMAX
    return f"{_PLAIN} / {{last}} ** 0.5" if rank > 1 and re.fullmatch(_MATRIX, name) else _PLAIN


def _by_meaning(name: str, description: str, sizes: list[str]) -> str:
    if fixed := re.fullmatch(r".*norm\d*_(weight|bias)", name):
        return f"torch.{'ones' if fixed[1] == 'weight' else 'zeros'}({{shape}}, dtype={{dtype}}, device=device)"
    code = _unless_causal(name, description, len(sizes))
    is_causal = name in ("attention_mask", "causal_mask") or (
        "attention mask" in description and "causal" in description
    )
    if is_causal and len(sizes) > 1:
        mask = "harness.causal_mask({shape}, {dtype}, device)"
        return mask if sizes[-2] == sizes[-1] else f"({mask} if {sizes[-2]} == {{last}} else {code})"
    return code


def random_input(name: str, spec: TensorSpec, sizes: list[str], by_meaning: bool, is_sampling: bool) -> str:
    """Write the expression for a tensor whose sizes have these identifiers."""
    code = _PLAIN
    if by_meaning and spec.dtype in ("float64", "float32", "float16", "bfloat16"):
        code = _by_meaning(name, (spec.description or "").lower(), sizes)
    if is_sampling and name == "probs":
        code = f"({code}).softmax(-1)"
    return code.format(shape=f"[{', '.join(sizes)}]", dtype=f"torch.{spec.dtype}", last=sizes[-1] if sizes else 1)
