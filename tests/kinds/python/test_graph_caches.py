"""Inductor's caches of graphs, whose keys leave out what a custom op is made of."""

import pytest

CODE = """
import torch
{setting}

@torch.library.custom_op("edited::scale", mutates_args=())
def scale(x: torch.Tensor, by: int) -> torch.Tensor:
    return x * by

scale.register_fake(lambda x, by: torch.empty_like(x))
scale.register_autograd(lambda ctx, upstream: (scale(upstream, {slope}), None))
compiled = torch.compile(lambda x: torch.ops.edited.scale(x, 1))

def step():
    x = torch.ones(4, requires_grad=True)
    compiled(x).backward(torch.ones(4))
    assert x.grad[0] == {slope}
"""
ON = ["env.TORCHINDUCTOR_FX_GRAPH_CACHE=1", "env.TORCHINDUCTOR_AUTOGRAD_CACHE=1"]


def remarks(kernrig, slope, *words, setting=""):
    kernrig.write("k.py", CODE.format(slope=slope, setting=setting))
    config = kernrig.write("b.yaml", "{kind: python, call: 'k.py:step', threads: 1}")
    (result,) = kernrig.quick(config, f"env.TORCHINDUCTOR_CACHE_DIR={kernrig.folder / 'inductor'}", *words)
    return [code for code in result["warning_codes"] if "graph" in code]


@pytest.mark.slow
def test_an_edited_backward_is_the_one_that_runs(kernrig):
    setting = "import torch._inductor.config; torch._inductor.config.fx_graph_cache = True"
    assert remarks(kernrig, 2) == []
    assert remarks(kernrig, 3, setting=setting) == ["graph_cache_off:fx_graph_cache"]


@pytest.mark.slow
def test_caches_that_the_user_turns_on_serve_only_the_same_code(kernrig):
    assert [remarks(kernrig, slope, *ON) for slope in (2, 2, 3)] == [[], ["cached_graph"], []]


def test_a_case_that_does_not_compile_loads_no_compiler(run, kernrig):
    code = "import sys\ndef call(): assert not {'torch._dynamo', 'torch._inductor.config'} & sys.modules.keys()"
    (result,) = run(call=f"{kernrig.write('k.py', code)}:call").values()
    assert result.status == "ok"
