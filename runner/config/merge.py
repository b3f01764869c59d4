"""The order of a config's layers, and the one deep merge that lays each over those before it.

A job's config is first merged as it is written, where `${...}` can see all of it (`merge_files`, `merge_arguments`):

1. kernrig's own config.yaml
2. the files, in the order of Hydra's defaults list
3. the arguments, in the order in which they were typed

That leaves a setting or an axis in up to three places: the root, the benchmark and the variant. So each variant is
then made whole from these layers (`vary`, `merge_variant`):

1. the root's settings
2. the benchmark
3. the variant, each of whose keys replaces the benchmark's as a whole
4. the root's settings that arguments gave, such as `measure.samples=5`
5. the root's axes, such as `size=1MiB`
6. the settings and axes that arguments gave this benchmark, such as `bench.copy.measure.samples=5`

Every value keeps its origin, and those of the values that it beat. Messages and conflicts.py read them.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from runner.config.axes import AxisKeys
from runner.config.benchmark import Benchmark, spec_of, specs_for
from runner.config.conflicts import cancellation
from runner.config.fields import as_list, word
from runner.config.hints import keys_of
from runner.config.origins import Node, Origin, dotted
from runner.config.overrides import Override, defines_benchmarks, read_value
from runner.config.scalars import KeyPath, Verbatim, like
from runner.config.settings import Settings
from runner.errors import ConfigError, suggest

_SETTINGS = tuple(Settings.model_fields)
_INDEX = r"-?[0-9]{1,9}"
_NAMED_FREELY = ("bench", "variants", "env", "tags")  # a number under these is a name
_MISSING = "???"  # OmegaConf's mark for a value that another file is to give


def merge(base: Node | None, over: Node) -> Node:
    """Lay one value over another. Mappings are merged key by key at every depth, and anything else is replaced."""
    if base is None:
        return over
    if not (base.is_mapping and over.is_mapping):
        return replace(over, beaten=(*base.history, *over.beaten))
    merged = base.with_parts({name: merge(base.get(name), part) for name, part in over.items()})
    # A message about a whole mapping points to the last file that has it.
    return merged if over.origin.argument else merged.with_origin(over.origin)


def merge_files(files: Sequence[tuple[KeyPath, Node]]) -> Node:
    """Merge the files in order, each under its key."""
    config = Node()
    for key, file in files:
        config = _merge_at(_open_references(config, key, file), key, _without_missing(file, config.get(*key)))
    return config.with_origin(Origin())


def merge_arguments(files: Node, overrides: Sequence[Override]) -> Node:
    """Merge the arguments over the files, in the order in which they were typed."""
    config = files
    swept: list[tuple[Override, KeyPath, Any]] = []  # each value that a sweep has set so far
    for override in sorted(overrides, key=lambda override: override.position):
        _refuse_unselected(config, override, overrides)
        layer = Node(override.value, Origin(override.key, argument=override))
        try:
            config = _inherit_keys(config, files, layer)
            config = _apply_argument(config, layer)
        except LookupError:
            raise ConfigError(f"argument {override.word}: the config has no {override.name}") from None
        for sweep, key, value in swept:
            if not (node := config.get(*key)) or node.value != value:
                raise ConfigError(cancellation(override, sweep))
        if override.names_cases:
            swept += [(override, key, leaf.value) for key, leaf in config.leaves() if leaf.origin.argument is override]
    return _hand_down_axes(config)


def vary(benchmark: Node, variant: Node) -> Node:
    """Lay a variant over its benchmark. Each of its keys replaces the benchmark's as a whole, and null removes one."""
    variant = variant.holding(variant.value or {})
    replaced = [name for name, part in variant.items() if part.is_mapping]
    varied = merge(_inherited(benchmark, variant).without(*replaced), variant)
    return without_nulls(varied).with_origin(variant.origin)


def merge_variant(config: Node, varied: Node, axis_keys: AxisKeys) -> Node:
    """Make a variant whole, or a benchmark that has none. `varied` is its own keys, as `vary` gives them."""
    settings = config.pick(_SETTINGS)
    own = _lift_axes(varied, axis_keys)
    whole = reduce(merge, [settings, own, settings.only(_is_from_argument)])
    whole = merge(whole, _root_axes_for(whole, config, axis_keys))
    whole = merge(whole, varied.pick([*_SETTINGS, "axes"]).only(_is_from_argument_for_benchmark))
    requested = {name: whole["axes"][name] for name, key in axis_keys.items() if key.on_request}
    return whole.with_parts(requested).with_origin(varied.origin)


def given_twice(varied: Node, axis_keys: AxisKeys) -> Iterator[str]:
    """The axes that stand both as a key and under `axes`, with no argument to say which is meant."""
    for name in axis_keys:
        key, axis = varied.get(name), varied.get("axes", name)
        if key and axis and not _is_from_argument_for_benchmark(key) and not _is_from_argument_for_benchmark(axis):
            yield name


def without_nulls(mapping: Node) -> Node:
    return mapping.pick(name for name, value in mapping.value.items() if value is not None)


def _is_from_argument(leaf: Node) -> bool:
    return any(origin.argument for origin in leaf.history)


def _is_from_argument_for_benchmark(leaf: Node) -> bool:
    """Whether `bench.NAME.KEY` set this key. A value that then took its place, as a variant's does, ranks with it."""
    return any(origin.argument and origin.argument.is_for_benchmark for origin in leaf.history)


def _is_from_argument_for_variant(leaf: Node) -> bool:
    return bool(leaf.origin.argument and leaf.origin.argument.is_for_variant)


# Changing the config at one key.


def _name_in(node: Node, name: str | int) -> str | int:
    """A part of a typed key, as the node knows it. In a list it is an index."""
    if not isinstance(node.value, list):
        return name
    if not re.fullmatch(_INDEX, str(name)):
        raise LookupError(name)
    return range(len(node.value))[int(name)]


def _find(node: Node | None, key: KeyPath) -> Node | None:
    """The part at a typed key, if there is one."""
    try:
        for name in key:
            node = node and node.get(_name_in(node, name))
    except LookupError:
        return None
    return node


def _with_part(node: Node, name: str | int, part: Node, cause: Origin) -> Node:
    if isinstance(name, str):
        return node.with_parts({name: part})
    items = [part.value if index == name else item for index, item in enumerate(node.value)]
    return Node(items, node.origin, (*node.beaten, cause), {**node.parts, name: part})


def _merge_at(base: Node | None, key: KeyPath, over: Node) -> Node:
    """Merge a value in at a key, and make the mappings on the way that are not there."""
    if not key:
        return merge(base, over)
    if base is None or not isinstance(base.value, dict | list):
        base = merge(base, Node({}, replace(over.origin, key=over.origin.key[: -len(key)])))
    name = _name_in(base, key[0])
    return _with_part(base, name, _merge_at(base.get(name), key[1:], over), over.origin)


def _delete_at(base: Node, key: KeyPath, cause: Origin) -> Node:
    name = _name_in(base, key[0])
    if name not in base:
        raise LookupError(name)
    if len(key) > 1:
        return _with_part(base, name, _delete_at(base[name], key[1:], cause), cause)
    if isinstance(name, str):
        return base.without(name)
    return Node([*base.value[:name], *base.value[name + 1 :]], base.origin, (*base.beaten, cause))


def _apply(config: Node, key: KeyPath, layer: Node) -> Node:
    """Do at a key what the argument of `layer` says: set, merge or delete."""
    config = _open_references(config, key, layer)
    if layer.origin.argument and layer.origin.argument.delete:
        _refuse_other_value(layer.origin.argument, _find(config, key), key)
        return _delete_at(config, key, layer.origin)
    for length, name in enumerate(key[1:], 1):
        parent = _find(config, key[:length])
        is_index = re.fullmatch(_INDEX, str(name)) and key[length - 1] not in _NAMED_FREELY
        if is_index and not (parent and isinstance(parent.value, dict | list)):
            raise LookupError(name)  # it would make a mapping where a list is meant
    return _merge_at(config, key, layer)


def _refuse_other_value(deletion: Override, present: Node | None, key: KeyPath) -> None:
    """Hold `~KEY=VALUE` to its value, as Hydra does."""
    if present is None or not deletion.text:
        return
    named = read_value(replace(deletion, delete=False)).value
    if _spelt(named) != _spelt(present.value):
        problem = f"{dotted(key)} has another value. To delete it whatever it holds, write ~{deletion.name}"
        raise ConfigError(f"argument {deletion.word}: {problem}")


def _spelt(value: Any) -> Any:
    """A value with each scalar as it is typed, since a variable's 1 is a number in a file and text in an argument."""
    if isinstance(value, dict):
        return {name: _spelt(part) for name, part in value.items()}
    if isinstance(value, list):
        return [_spelt(item) for item in value]
    return str(value).lower() if isinstance(value, bool) else str(value)


def _open_references(config: Node, key: KeyPath, layer: Node) -> Node:
    """Write out each `${...}` that stands for a mapping or a list which the layer sets only a part of."""
    for inner in _mappings_on_the_way(key, layer):
        node = _find(config, inner)
        if node and isinstance(node.value, str) and node.value.startswith("${"):
            from runner.config.interpolation import opened  # OmegaConf stays off the import path of a Job

            if (parts := opened(config, inner, node.value)) is not None:
                config = _merge_at(config, inner, Node(parts, node.origin))
    return config


def _mappings_on_the_way(key: KeyPath, layer: Node) -> Iterator[KeyPath]:
    """The keys at which a layer that stands at `key` is merged into a mapping, outermost first."""

    def inside(key: KeyPath, value: Any) -> Iterator[KeyPath]:
        if isinstance(value, dict):
            yield key
            for name, part in value.items():
                yield from inside((*key, name), part)

    yield from (key[:length] for length in range(1, len(key)))
    yield from inside(key, layer.value)


def _without_missing(file: Node, base: Node | None) -> Node:
    """A file without each `???` for which an earlier file has a value, as in Hydra."""
    if base is None or not file.is_mapping:
        return file
    kept = file.pick(name for name, value in file.value.items() if value != _MISSING or name not in base)
    return kept.with_parts({name: _without_missing(part, base.get(name)) for name, part in kept.items()})


# What an argument under `bench` does beyond its own key.


def _refuse_unselected(config: Node, override: Override, overrides: Sequence[Override]) -> None:
    if override.key[0] != "bench" or len(override.key) < 3:
        return
    name, selected = override.key[1], dict(config.items("bench"))
    its_own = [other for other in overrides if other.key[:2] == ("bench", name)]
    if name not in selected and not defines_benchmarks(its_own):
        raise ConfigError(f"argument {override.word}: '{name}' is not selected. {suggest(name, selected)}")


def _split(layer: Node, depth: int) -> Iterator[Node]:
    """The parts of an argument whose keys are at least so long. A mapping further up is taken key by key."""
    if len(layer.origin.key) >= depth:
        yield layer
    else:
        for _, part in layer.items():
            yield from _split(part, depth)


def _inherited(benchmark: Node, variant: Node) -> Node:
    """The keys that mean something to a variant. A python variant drops `source`, and one with `setup` drops `call`."""
    own_kind, kind = variant.value_at("kind"), benchmark.value_at("kind")
    spec = spec_of(own_kind or kind)
    changes_kind = bool(own_kind) and word(own_kind) != word(kind)
    inherited = benchmark.without(*spec.not_inherited(variant.value or {}, changes_kind))
    return inherited.pick(keys_of(spec)) if changes_kind else inherited


def _inherit_keys(config: Node, files: Node, layer: Node) -> Node:
    """Copy into a file's variant each key of its benchmark that the argument changes only a part of.

    A variant's key replaces the benchmark's as a whole, so `bench.a.variants.v.axes.n=2` would erase the other axes.
    """
    for part in _split(layer, 5):
        key = part.origin.key
        if key[0] != "bench" or key[2] != "variants" or not (len(key) > 5 or part.is_mapping):
            continue
        written, variant, name = files.get(*key[:4]), config.get(*key[:4]), key[4]
        if not (written and variant and isinstance(variant.value, dict | None)) or name in written or name in variant:
            continue
        if inherited := _inherited(config["bench"][key[1]], variant).get(name):
            config = _merge_at(config, key[:5], inherited.holding(_moved_into_variant(inherited.value)))
    return config


def _moved_into_variant(value: Any, depth: int = 0) -> Any:
    """A benchmark's value as it must read two levels down, for a relative `${..name}` that points out of it."""
    if isinstance(value, dict):
        return {name: _moved_into_variant(part, depth + 1) for name, part in value.items()}
    if isinstance(value, list):
        return [_moved_into_variant(item, depth + 1) for item in value]
    if isinstance(value, str) and not isinstance(value, Verbatim) and "${" in value:
        return re.sub(rf"(?<!\\)(\$\{{\s*\.{{{depth + 1},}})", r"\1..", value)
    return value


def _apply_argument(config: Node, layer: Node) -> Node:
    """Apply an argument at its key, and in each variant whose own key would hide it."""
    reached = config
    for part in _split(layer, 3):
        reached = _reach_variants(reached, part)
    try:
        return _apply(reached, layer.origin.key, layer)
    except LookupError:
        if not _is_in_a_variant(config, layer.origin.key):
            raise
        return reached  # only variants have the key to delete, or the list to change


def _is_in_a_variant(config: Node, key: KeyPath) -> bool:
    """Whether a variant has a key of its benchmark as its own."""
    if key[0] != "bench" or len(key) < 3:
        return False
    return any(_find(variant, key[2:]) for _, variant in config.items("bench", str(key[1]), "variants"))


def _reach_variants(config: Node, layer: Node) -> Node:
    """Apply one key of an argument for a benchmark to its variants."""
    key = layer.origin.key
    if key[0] != "bench" or key[2] == "variants":
        return config
    variants = ("bench", str(key[1]), "variants")
    config = _open_references(config, variants, Node({}))
    for label, _ in config.items(*variants):
        config = _open_references(config, (*variants, label, *key[2:]), layer)
    # A change to a tensor is not for a variant that does without that tensor. A tensor that is new to all is.
    makes_parent = not _find(config, key[:-1]) and not _is_in_a_variant(config, key[:-1])
    for label, _ in config.items(*variants):
        config = _reach_variant(config, (*variants, label), layer, makes_parent)
    return config


def _takes_new_keys(benchmark: Node, variant: Node, name: str | int) -> bool:
    """Whether what is added to a benchmark's key is meant for a variant. Another kind's `kwargs` are another's."""
    kind, own_kind = benchmark.value_at("kind"), variant.value_at("kind")
    if own_kind in (None, kind) or name in keys_of(Benchmark):
        return True
    return kind is None and name in keys_of(spec_of(own_kind))  # as in a stored config


def _is_wanted(own: Node | None) -> bool:
    """Whether a variant has a key. A file's null says that it does without, and an argument's only empties it."""
    return own is not None and (own.value is not None or own.origin.argument is not None)


def _reach_variant(config: Node, place: KeyPath, layer: Node, makes_parent: bool) -> Node:
    """Replace what one variant has at an argument's key, or add the key to the variant's own mapping."""
    argument, inner = layer.origin.argument, layer.origin.key[2:]
    benchmark, variant = config.get(*place[:2]), config.get(*place)
    if not (argument and benchmark and variant and variant.is_mapping):
        return config
    takes_new_keys = _takes_new_keys(benchmark, variant, inner[0])
    own, parent = _find(variant, inner), _find(variant, inner[:-1])
    has_it = _is_wanted(own)
    if parent is None:
        has_room = makes_parent and _is_wanted(variant.get(inner[0]))
    else:
        has_room = inner[0] in variant and _is_wanted(parent)
    displaced = []  # such as the variant's `setup`, where the argument gives `call`
    if takes_new_keys and layer.value is not None:
        spec = spec_of(variant.value_at("kind") or benchmark.value_at("kind"))
        displaced = [other for other in spec.alternatives.get(str(inner[0]), ()) if other in variant]
    if not (has_it or displaced or (takes_new_keys and has_room and not argument.delete)):
        return config
    for other in displaced:
        config = _delete_at(config, (*place, other), layer.origin)
    key = (*place, *inner)
    config = _apply(config, key, replace(layer, origin=replace(layer.origin, key=key)))
    # What was set for this variant by name beats what is set for its whole benchmark.
    return _merge_at(config, place, variant.only(_is_from_argument_for_variant))


# Axes.


def _hand_down_axes(config: Node) -> Node:
    """Write an argument such as `n=5` into the benchmarks too, if a `${...}` may refer to that axis there.

    `${bench.a.axes.n}` must give the value that the axis will have, or the case's name would be false.
    """
    for name, axis in config.items("axes"):
        if axis.value is None or not axis.origin.argument:
            continue
        if not re.search(rf"\$\{{[^}}]*\.{re.escape(name)}\b", repr(config.value)):
            continue
        for key in list(_keys_of_axis(config, name)):
            if written := config.get(*key):
                config = _merge_at(config, key, written.holding(like(written.value, axis.value)))
    return config


def _keys_of_axis(config: Node, name: str) -> Iterator[KeyPath]:
    """The keys at which benchmarks and variants may have an axis for the root's axis of that name to replace."""
    for bench, benchmark in config.items("bench"):
        is_key = any(name in spec.keys_among(()) for spec in specs_for(benchmark.value))
        variants = [("bench", bench, "variants", label) for label, _ in benchmark.items("variants")]
        for place in (("bench", bench), *variants):
            written = config.get(*place, "axes", name)
            if written and _is_from_argument_for_benchmark(written):
                continue
            yield (*place, "axes", name)
            if is_key:
                yield (*place, name)


def _lift_axes(varied: Node, axis_keys: AxisKeys) -> Node:
    """Move the keys that make an axis, such as a collective's `size`, under `axes`, over their defaults."""
    if not axis_keys:
        return varied
    rest = varied.without(*axis_keys)
    in_points = {name for row in rest.value.get("points", []) for name in row}
    of_other_keys = spec_of(rest.value.get("kind")).axis_defaults(rest.value)
    defaults = {
        name: of_other_keys.get(name, key.default)
        for name, key in axis_keys.items()
        if key.default is not None and name not in in_points
    }
    origin = varied.origin_at(("axes",))
    layers = [Node(defaults, origin), varied.get("axes") or Node(), varied.pick(axis_keys)]
    axes = reduce(merge, layers).with_origin(origin)
    one_word = [name for name, key in axis_keys.items() if key.stays_a_key and isinstance(axes.value_at(name), str)]
    return rest.with_parts({**{name: axes[name] for name in one_word}, "axes": axes})


def _root_axes_for(whole: Node, config: Node, axis_keys: AxisKeys) -> Node:
    """The layer in which the root's axes replace a variant's. Those that select rows of `points` are left out."""
    in_points = {name for row in whole.value.get("points", []) for name in row} if config.items("axes") else ()
    axes, variables = {}, {}
    for name, axis in config.items("axes"):
        if whole.get("axes", name) or name in axis_keys:
            if name not in in_points:
                axes[name] = axis.holding(like(whole.value_at("axes", name), axis.value))
        elif isinstance(whole.value_at("env", name), list):
            variables[name] = axis.holding(as_list(axis.value))
    groups = {"axes": axes, "env": variables}
    return Node().with_parts(
        {group: Node({}, whole.origin_at((group,))).with_parts(parts) for group, parts in groups.items() if parts}
    )
