"""Right code that others wrote, as pairs of implementations: torch's ops, modules and optimizers, and stock models."""

import contextlib
import copy
import importlib
import itertools
import random
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations, common_modules, common_optimizers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from perf.outside import models
from perf.outside.answers import tensors_in
from perf.outside.mutator import Mutation, planter

# Importing torch's tests freezes these flags, which are not frozen for a user.
vars(torch.backends)["__allow_nonbracketed_mutation_flag"] = True

Context = Callable[[], contextlib.AbstractContextManager[Any]]
MOST_SAMPLES = 24  # of an op's, from which one is drawn
STEPS = 5  # of an optimizer, after which its answer is read


@cache
def _infos(table: str) -> dict[str, Any]:
    """Index one of torch's tables by name. As a global, all of it would be part of each case's state."""
    if table == "modules":
        return {info.name: info for info in common_modules.module_db}
    if table == "optimizers":
        return {info.name: info for info in common_optimizers.optim_db}
    infos = common_methods_invocations.python_ref_db if table == "refs" else common_methods_invocations.op_db
    return {info.full_name.removeprefix("_refs."): info for info in infos}


class Case(NamedTuple):
    """One implementation, in one dtype and on one sample of arguments, perhaps with a fault."""

    family: str
    subject: str
    dtype: str = "float32"
    seed: int = 0
    sample: int = 0
    mutation: Mutation | None = None

    @property
    def host(self) -> str:
        """The name of the case without its fault."""
        return f"{self.family}/{self.subject}/{self.dtype}"

    @property
    def name(self) -> str:
        return self.host + (f"/{self.mutation.first_line}.{self.mutation.number}" if self.mutation else "")

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)


class _Decomposed(TorchDispatchMode):
    """A mode that replaces each op that torch._decomp implements with that implementation."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        decomposition = torch._decomp.decomposition_table.get(func)
        is_own = getattr(decomposition, "__module__", "").startswith("torch._decomp")
        if is_own and (result := decomposition(*args, **kwargs or {})) is not NotImplemented:
            return result
        return func(*args, **kwargs or {})


def _call(function: Callable[..., Any], contexts: list[Context], *arguments: Any) -> Any:
    """Call a function inside some contexts. The last of the arguments has those that go by keyword."""
    if not contexts:
        return function(*arguments[:-1], **arguments[-1])
    with contexts[0]():
        return _call(function, contexts[1:], *arguments)


class _Wrapped(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module, contexts: list[Context]) -> None:
        super().__init__()
        self.inner, self.contexts = inner, contexts

    def forward(self, *arguments: Any) -> Any:
        return _call(self.inner, self.contexts, *arguments)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _widened(value: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.detach().double() if x.is_floating_point() else x.clone(), value)


def _backward_inputs(result: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return the outputs that have a gradient, and a fixed gradient for each."""
    outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    return outputs, [x.new_tensor(np.cos(np.arange(x.numel())).reshape(x.shape)) for x in outputs]


def _gradients(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    args = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), args)
    leaves = [leaf for leaf in tree_leaves(args) if getattr(leaf, "requires_grad", False)]
    with torch.enable_grad():
        outputs, upstream = _backward_inputs(op(*args, **kwargs))
        gradients = torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)
    return [gradient for gradient in gradients if gradient is not None]


class Family:
    """A source of subjects. Each has the code under test, a reference, and samples of arguments."""

    mutated: tuple[str, ...] = ()  # parts of the paths of the files in which faults are planted
    mutants = 1  # for each case
    has_16_bits = True
    is_thinned = True  # by --size
    is_known_right = False  # or else it counts as right only if it agrees with its reference in float64

    def subjects(self) -> list[str]:
        raise NotImplementedError

    def samples(self, case: Case) -> Iterator[list[Any]]:
        """Yield lists of arguments, each with a mapping of keyword arguments at its end."""
        raise NotImplementedError

    def build(self, case: Case, is_reference: bool, faults: list[Context]) -> Any:
        """Make what the benchmark names."""
        raise NotImplementedError

    def keys(self, case: Case, file: str) -> dict[str, Any]:
        """Return the keys of the benchmark, given the file that has `code`, `reference` and `inputs`."""
        return {"call": f"{file}:code", "inputs": f"{file}:inputs", "check": {"reference": f"{file}:reference"}}

    def run(self, case: Case, built: Any, arguments: list[Any], dtype: torch.dtype) -> Any:
        """Give all that the code answers, without kernrig."""
        return built(*arguments)

    def code(self, case: Case) -> Any:
        return self.build(case, False, [planter(case.mutation)] if case.mutation else [])

    def arguments(self, case: Case, seed: int) -> list[Any]:
        _seed(seed)
        return next(itertools.islice(self.samples(case), case.sample, None))

    def answer(self, case: Case, *, of_reference: bool = False, widened: bool = True) -> list[torch.Tensor]:
        """Run a case on the values that kernrig will time, by default in float64. The arguments count as answers."""
        arguments = copy.deepcopy(_first_arguments(case._replace(mutation=None)))
        arguments = _widened(arguments) if widened else arguments
        built = self.build(case, True, []) if of_reference else self.code(case)
        _seed(case.seed)
        result = self.run(case, built, arguments, torch.float64 if widened else case.torch_dtype)
        return list(tensors_in([result, arguments]))


@lru_cache(maxsize=1)
def _first_arguments(case: Case) -> list[Any]:
    return FAMILIES[case.family].arguments(case, case.seed)


class Refs(Family):
    """Each op of torch._refs, against torch's own."""

    mutated = ("/torch/_refs/",)
    table = "refs"

    def subjects(self) -> list[str]:
        return [name for name in _infos(self.table) if "empty" not in name]  # whose values are not defined

    def samples(self, case: Case) -> Iterator[list[Any]]:
        info = _infos(self.table)[case.subject]
        for sample in info.sample_inputs_func(info, "cpu", case.torch_dtype, False):
            yield [sample.input, *sample.args, sample.kwargs]

    def build(self, case: Case, is_reference: bool, faults: list[Context]) -> Any:
        info = _infos(self.table)[case.subject]
        return partial(_call, info.torch_opinfo.op if is_reference else info.op, faults)


class Decompositions(Refs):
    """Each op of op_db under torch._decomp, against itself without."""

    mutated = ("/torch/_decomp/",)
    mutants = 2
    table = "ops"

    def function(self, case: Case) -> Callable[..., Any]:
        return _infos(self.table)[case.subject].op

    def build(self, case: Case, is_reference: bool, faults: list[Context]) -> Any:
        return partial(_call, self.function(case), [] if is_reference else [*faults, _Decomposed])


class Gradients(Decompositions):
    """The gradients of the ops of torch.nn.functional, with and without torch._decomp."""

    mutants = 1

    def subjects(self) -> list[str]:
        return [name for name in _infos(self.table) if name.startswith("nn.functional")]

    def function(self, case: Case) -> Callable[..., Any]:
        return partial(_gradients, super().function(case))


class Modules(Family):
    """Each module of module_db under torch._decomp, against itself without."""

    mutated = ("/torch/_decomp/",)

    def subjects(self) -> list[str]:
        return list(_infos("modules"))

    def _module_inputs(self, case: Case) -> list[Any]:
        info = _infos("modules")[case.subject]
        return info.module_inputs_func(info, device="cpu", dtype=case.torch_dtype, requires_grad=False, training=False)

    def samples(self, case: Case) -> Iterator[list[Any]]:
        for sample in self._module_inputs(case):
            yield [*sample.forward_input.args, sample.forward_input.kwargs]

    def module(self, case: Case, is_reference: bool, faults: list[Context]) -> torch.nn.Module:
        given = self._module_inputs(case)[case.sample].constructor_input
        module = _infos("modules")[case.subject].module_cls(*given.args, **given.kwargs)
        return _Wrapped(module, [] if is_reference else [*faults, _Decomposed])

    def trains(self, case: Case) -> bool:
        return False

    def build(self, case: Case, is_reference: bool, faults: list[Context]) -> Any:
        def make() -> torch.nn.Module:
            _seed(case.seed)
            return self.module(case, is_reference, faults)

        return make

    def keys(self, case: Case, file: str) -> dict[str, Any]:
        keys = super().keys(case, file)
        return {"module": keys.pop("call"), **keys, "autograd": "full" if self.trains(case) else "none"}

    def run(self, case: Case, built: Any, arguments: list[Any], dtype: torch.dtype) -> Any:
        module = built().to(case.torch_dtype).to(dtype).train(self.trains(case))
        with torch.set_grad_enabled(self.trains(case)):
            result = module(*arguments)
        if self.trains(case):
            torch.autograd.backward(*_backward_inputs(result))
        return result, list(module.buffers()), [parameter.grad for parameter in module.parameters()]


class Models(Modules):
    """Stock models with `sdpa` against `eager`, or in channels_last against the usual layout."""

    mutated = ("/transformers/models/", "/transformers/integrations/sdpa", "/transformers/activations")
    mutants = 2
    is_thinned = False
    is_known_right = True

    def subjects(self) -> list[str]:
        return [f"{name}.{passes}" for name in models.NAMES for passes in ("forward", "full")]

    def trains(self, case: Case) -> bool:
        return case.subject.endswith(".full")

    def samples(self, case: Case) -> Iterator[list[Any]]:
        yield models.arguments(case.subject.partition(".")[0], case.torch_dtype)

    def module(self, case: Case, is_reference: bool, faults: list[Context]) -> torch.nn.Module:
        return _Wrapped(models.build(case.subject.partition(".")[0], is_plain=is_reference), faults)


class Compiled(Models):
    """A few of the stock models under torch.compile, against their plain eager form."""

    mutants = 0
    has_16_bits = False

    def subjects(self) -> list[str]:
        return ["gpt2.forward", "llama.full", "resnet.forward"]

    def keys(self, case: Case, file: str) -> dict[str, Any]:
        return super().keys(case, file) | {"compile": "default"}


class Optimizers(Family):
    """A training step with each optimizer and setting of optim_db: `foreach` or `fused`, against the plain loop."""

    mutated = ("/torch/optim/",)
    has_16_bits = False
    mutants = 2

    @staticmethod
    @cache
    def _settings(name: str) -> list[dict[str, Any]]:
        return [setting.kwargs for setting in _infos("optimizers")[name].optim_inputs_func(device="cpu")]

    def subjects(self) -> list[str]:
        return [
            f"{name}.{number}.{form}"
            for name, info in _infos("optimizers").items()
            for number in range(len(self._settings(name)))
            for form in info.supported_impls
            if form in ("foreach", "fused")
        ]

    def samples(self, case: Case) -> Iterator[list[Any]]:
        yield [torch.randn(8, 16), {}]

    def build(self, case: Case, is_reference: bool, faults: list[Context]) -> Any:
        name, number, form = case.subject.split(".")
        settings = self._settings(name)[int(number)] | ({"foreach": False} if is_reference else {form: True})

        def setup(x: torch.Tensor) -> Callable[[], torch.Tensor]:
            _seed(case.seed)
            model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 16)).to(x)
            optimizer = _infos("optimizers")[name].optim_cls(model.parameters(), **copy.deepcopy(settings))

            def step() -> torch.Tensor:
                optimizer.zero_grad()
                loss = (model(x) - x).square().mean()
                loss.backward()
                _call(optimizer.step, faults, {})
                return loss.detach()

            return step

        return setup

    def keys(self, case: Case, file: str) -> dict[str, Any]:
        return {
            "tensors": {"x": {"shape": [8, 16]}},
            "variants": {"plain": {"setup": f"{file}:reference"}, "code": {"setup": f"{file}:code"}},
            "where": "variant == 'code'",
            "check": {"variant": "plain"},
        }

    def run(self, case: Case, built: Any, arguments: list[Any], dtype: torch.dtype) -> Any:
        """Give the losses, and how far the steps have moved each weight."""
        step = built(arguments[0])
        weights = list(step.__closure__[step.__code__.co_freevars.index("model")].cell_contents.parameters())
        before = [weight.detach().clone() for weight in weights]
        losses = [step() for _ in range(STEPS)]
        return losses, [weight.detach() - start for weight, start in zip(weights, before, strict=True)]


FAMILIES: dict[str, Family] = {
    family.__name__.lower(): family()
    for family in (Refs, Decompositions, Gradients, Modules, Optimizers, Models, Compiled)
}


def load(fields: tuple[Any, ...], mutation: tuple[Any, ...] | None) -> tuple[Any, Any, Callable[..., list[Any]]]:
    """Give a case's code, its reference and the function for its inputs. The file of each benchmark calls this."""
    case = Case(*fields, Mutation(*mutation) if mutation else None)
    family = FAMILIES[case.family]

    def inputs(seed: int, dtype: torch.dtype) -> list[Any]:
        return family.arguments(case, seed)

    return family.code(case), family.build(case, True, []), inputs


for _module in ("torch._dynamo", "torch._refs.linalg", "torch.fx.experimental.symbolic_shapes"):
    importlib.import_module(_module)  # or each forked worker would
