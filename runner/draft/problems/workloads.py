"""A definition and its workloads, held against each other, as the names and the rows of a benchmark."""

import ast
import random
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.scalars import KeyPath
from runner.config.validate import order_lets
from runner.draft.problems.names import identifiers, translated
from runner.dtypes import parse_dtype
from runner.errors import BadValue, ConfigError, shorten, suggest
from runner.expressions import Scope, names_in
from runner.importers.problems.documents import Document
from runner.importers.problems.folder import DATA_VARIABLE, Problem
from runner.importers.problems.schema import Definition, Input, TensorSpec, Tolerance, Trace, Workload
from runner.plan.datafiles import form_in

SCALAR, CUSTOM, RANDOM, SAVED = "scalar", "custom", "random", "safetensors"
_LFS_POINTER = b"version https://git-lfs"


class Recipe(NamedTuple):
    """How one workload comes by its inputs."""

    types: dict[str, str]  # of each input
    saved: dict[str, tuple[str, str]]  # for those from a file: its path in the output, and the tensor's name


def _drawn_scalar(name: str, spec: TensorSpec) -> int | float | bool:
    """Draw a `random` input that is no tensor. All variants must get the same, so that is done once, here."""
    generator, dtype = random.Random(name), parse_dtype(spec.dtype)
    if dtype.family == "float":
        return round(generator.gauss(), 4)
    return generator.random() < 0.5 if dtype.family == "bool" else generator.randrange(-128, 128)


class Workloads:
    """The workloads of one definition."""

    def __init__(self, problem: Problem, notes: list[str]) -> None:
        self.problem, self._document = problem, problem.definition
        self.definition = definition = problem.definition.read(Definition)
        self.is_flashinfer = problem.is_flashinfer
        self._check_definition()
        self._check_reference()
        self.names = identifiers([*definition.axes, *definition.inputs])
        notes += [f"{shorten(old)} is called {new}" for old, new in self.names.items() if old != new]
        self.constants = {
            self.names[name]: axis.value for name, axis in definition.axes.items() if axis.type == "const"
        }
        self.derived = self._derived_axes()
        self.floats: set[str] = set()  # those of them that come out as floats, as n / 2 does
        self.constraints = self._constraints(notes)
        self.files: dict[Path, str] = {}  # each file of tensors, with its path in the output
        self.recipes: list[Recipe] = []  # a row's `workload` is its place here
        self.rows: list[dict[str, Any]] = []
        if not problem.workloads:
            raise self._document.unsupported(("name",), "a definition without workloads")
        for document in problem.workloads:
            self._add(document)
        self.scalars = [name for name in definition.inputs if any(how.types[name] == SCALAR for how in self.recipes)]
        # A scalar that only some workloads have is 0 in the others, which do not read it.
        filled = (row | {self.names[name]: row.get(self.names[name], 0) for name in self.scalars} for row in self.rows)
        self.rows = list({repr(sorted(row.items())): row for row in filled}.values())
        uuids = {(trace.data.get("workload") or trace.data)["uuid"] for trace in problem.workloads}
        if len(self.rows) < len(uuids):
            notes.append(f"{len(uuids)} workloads make {len(self.rows)} rows, since some differ only in their uuid")

    def sizes(self, spec: TensorSpec) -> list[str]:
        """Spell a shape with identifiers and numbers."""
        return [self.names[size] if size in self.definition.axes else str(int(size)) for size in spec.shape or ()]

    def _check_definition(self) -> None:
        definition, document = self.definition, self._document
        if self.is_flashinfer and (definition.op_type == "sampling" or definition.name.startswith("dsa_topk_indexer")):
            raise document.unsupported(("op_type",), f"FlashInfer's own way to judge {shorten(definition.op_type)}")
        for group, tensors, others in (
            ("inputs", definition.inputs, "axes"),
            ("outputs", definition.outputs, "inputs"),
        ):
            for name, spec in tensors.items():
                if name in getattr(definition, others):
                    raise document.error((group, name), f"this name is under `{others}` too")
                if group == "outputs" and spec.dtype.startswith("float4"):
                    raise document.unsupported((group, name, "dtype"), f"an output of {spec.dtype}")
                for index, size in enumerate(spec.shape or ()):
                    if size not in definition.axes and not (size.isdecimal() and len(size) < 19):
                        problem = f"{shorten(size)} is no axis. {suggest(size, definition.axes)}"
                        raise document.error((group, name, "shape", index), problem)

    def _check_reference(self) -> None:
        try:
            tree = ast.parse(self.definition.reference)
        except (SyntaxError, RecursionError, MemoryError) as error:
            raise self._document.error(("reference",), f"this is not Python: {error}") from None
        functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
        for key, name in (("reference", "run"), ("custom_inputs_entrypoint", self.definition.custom_inputs_entrypoint)):
            if name and name not in functions:
                raise self._document.error((key,), f"the reference defines no function {shorten(name)}")
        taken, given = [part.arg for part in functions["run"].args.args], list(self.definition.inputs)
        if taken != given and set(taken) == set(given):  # as after a tool has sorted the keys
            raise self._document.error(("inputs",), f"these must have the order of run({', '.join(taken)})")

    def _derived_axes(self) -> dict[str, str]:
        """The expression of each `expr` axis, in an order in which they can be worked out."""
        derived, axes = {}, self.definition.axes
        for name, axis in axes.items():
            try:
                if axis.expression:
                    derived[self.names[name]] = translated(axis.expression, axes, self.names)
                    order_lets(derived)
            except BadValue as error:
                raise self._document.error(("axes", name, "expression"), str(error).replace("`let`", "this")) from None
        return order_lets(derived)

    def _constraints(self, notes: list[str]) -> list[str]:
        """Translate the constraints. Neither harness evaluates them, so some are prose, and those get a note."""
        constraints = []
        for index, text in enumerate(self.definition.constraints or ()):
            try:
                constraints.append(translated(text, self.names, self.names, is_condition=True))
            except BadValue as error:
                notes.append(self._document.explain(("constraints", index), f"this is not checked: {error}"))
        return constraints

    def _add(self, document: Document) -> None:
        """Check one workload, and add its row."""
        key: KeyPath = ("workload",) if self.is_flashinfer else ()
        workload = document.read(Trace).workload if key else document.read(Workload)
        try:
            row, values = self._axes(workload)
            recipe = Recipe({}, {})
            for name in workload.inputs:
                if name not in self.definition.inputs:
                    hint = suggest(name, self.definition.inputs)
                    raise BadValue(f"the definition has no such input. {hint}", ("inputs", name))
            for name, spec in self.definition.inputs.items():
                given = workload.inputs.get(name, Input(type="random"))
                if given.type == RANDOM and spec.shape is None:
                    given = Input(type="scalar", value=_drawn_scalar(name, spec))
                if given.type in (RANDOM, SAVED) and spec.dtype.startswith("float4"):
                    raise self._document.unsupported(("inputs", name, "dtype"), f"a {given.type} input of {spec.dtype}")
                recipe.types[name] = given.type
                if given.type == SCALAR:
                    row[self.names[name]] = given.value
                elif given.type == SAVED:
                    recipe.saved[name] = self._saved(name, given, Scope(values).evaluate(self.sizes(spec)))
                elif given.type == CUSTOM and not self.definition.custom_inputs_entrypoint:
                    raise BadValue("the definition has no custom_inputs_entrypoint to make it", ("inputs", name))
        except BadValue as error:
            raise document.error((*key, *error.key), str(error)) from None
        if recipe not in self.recipes:
            self.recipes.append(recipe)
        self.rows.append(row | self._tolerance(workload) | {"workload": self.recipes.index(recipe)})

    def _axes(self, workload: Workload) -> tuple[dict[str, Any], dict[str, Any]]:
        """The values of a workload's `var` axes, and those of all axes."""
        axes = self.definition.axes
        for name in workload.axes:
            if name not in axes:
                raise BadValue(f"the definition has no such axis. {suggest(name, axes)}", ("axes", name))
        variable = [name for name, axis in axes.items() if axis.type == "var"]
        if missing := [name for name in variable if name not in workload.axes]:
            raise BadValue(f"the axis {shorten(missing[0])} needs a value", ("axes",))
        row = {self.names[name]: workload.axes[name] for name in variable}
        values = self._all_axes(row)
        for name, value in workload.axes.items():
            if value != values[self.names[name]]:
                raise BadValue(f"the definition makes this {values[self.names[name]]}, not {value}", ("axes", name))
        return row, values

    def _all_axes(self, row: dict[str, Any]) -> dict[str, Any]:
        """Add the other axes to a row, and hold them to the constraints that need no tensor."""
        scope = Scope(values := self.constants | row)
        try:
            for name, expression in self.derived.items():
                values[name] = scope.whole(expression)
                if isinstance(scope.evaluate(expression), float):
                    self.floats.add(name)
            for constraint in self.constraints:
                if names_in(constraint) <= values.keys() and not scope.holds(constraint):
                    raise BadValue(f"these break the constraint {constraint}")
        except BadValue as error:
            raise BadValue(str(error), ("axes",)) from None
        return values

    def _saved(self, name: str, given: Input, shape: list[int]) -> tuple[str, str]:
        """Check a saved tensor against the definition, and give it a file in the output."""
        assert given.path and given.tensor_key
        try:
            if not given.path.endswith(".safetensors"):
                raise BadValue(f"{shorten(given.path)} must end in .safetensors")
            if not (path := self.problem.saved_file(given.path)):
                cure = "" if self.is_flashinfer else f". Set {DATA_VARIABLE} to the data set that has it"
                raise BadValue(f"there is no file {shorten(given.path, 300)} in {self.problem.root}{cure}")
            with suppress(OSError), path.open("rb") as file:  # `form_in` tells why it cannot be read
                if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise BadValue(f"{path} is only a pointer of Git LFS. Fetch it with: git lfs pull")
            form, dtype = form_in(f"{path}:{given.tensor_key}"), self.definition.inputs[name].dtype
            if form != (tuple(shape), dtype):
                held = f"{form[1]} of the shape {list(form[0])}" if form else "float4"
                raise BadValue(f"{path} has {held}, but the definition asks for {dtype} of the shape {shape}")
        except ConfigError as error:
            raise BadValue(str(error), ("inputs", name, "path")) from None
        return self.files.setdefault(path, f"data/{len(self.files)}.safetensors"), given.tensor_key

    def _tolerance(self, workload: Workload) -> dict[str, Any]:
        """A workload's tolerance, by the names that the config has for it."""
        is_moe = self.definition.op_type == "moe" or "moe_fp8_block_scale" in self.definition.name
        usual = Tolerance(required_matched_ratio=0.95 if is_moe else 1) if self.is_flashinfer else Tolerance()
        given = workload.tolerance
        own = usual.model_copy(update=given.model_dump(exclude_unset=True) if given else {})
        return {
            "atol": own.max_atol,
            "rtol": own.max_rtol,
            "matched_ratio": own.required_matched_ratio,
            "error_cap": "inf" if own.max_error_cap is None else own.max_error_cap,
            "allow_negative_inf": own.allow_negative_inf,
        }
