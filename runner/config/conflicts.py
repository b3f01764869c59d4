"""Arguments that lost to another or reached no variant, as the origins of a merged config's values show."""

from collections.abc import Iterable, Iterator, Mapping

from runner.config.origins import Node, Origin
from runner.config.overrides import Override


def outranked(bench: str, variant: str | None, whole: Node) -> Iterator[str]:
    """A notice for each argument that lost to an earlier one, where Hydra's users expect the later to win."""
    for part in whole.parts.values():
        yield from outranked(bench, variant, part)
    winner = whole.origin.argument
    if winner is None or whole.is_mapping:
        return
    rivals = [(origin.argument, origin.written) for origin in whole.history if origin.argument]
    latest, its_value = max(rivals, key=lambda rival: rival[0].position)
    if latest.position > winner.position and its_value != whole.origin.written:
        names_variant = winner.is_for_variant or latest.is_for_variant
        whose = f"the variant {variant} of {bench}" if names_variant else bench
        yield f"argument {latest.word} does not apply to {whose}, because {winner.word} beats it in either order"


def cancelled_sweeps(wholes: Mapping[tuple[str, str | None], Node]) -> Iterator[str]:
    """A problem for each swept value that lost to another argument in a variant, whose cases would be named for it.

    A case shows its own value of an axis, so some benchmarks may pin a swept axis as long as one does not.
    """
    kept: set[int] = set()
    lost: list[tuple[Override, str]] = []
    for (bench, variant), whole in wholes.items():
        for _, leaf in whole.leaves():
            for origin in leaf.history:
                if not (sweep := origin.argument) or not sweep.names_cases:
                    continue
                if rival := _rival(leaf, origin):
                    whose = f"the variant {variant} of {bench}" if rival.is_for_variant else bench
                    lost.append((sweep, cancellation(rival, sweep, f" in {whose}")))
                elif leaf.origin.argument is sweep and sweep.key[0] == "axes":
                    kept.add(sweep.position)
    return (problem for sweep, problem in lost if sweep.position not in kept)


def _rival(leaf: Node, origin: Origin) -> Override | None:
    """The argument that changed what another one wrote into a leaf, or into an item of it."""
    arguments = [part.origin.argument for _, part in leaf.leaves()]
    if leaf.origin.argument is origin.argument:
        return next((argument for argument in arguments if argument and argument is not origin.argument), None)
    if origin.argument in arguments or leaf.origin.written == origin.written:
        return None
    is_item = origin.key[-1] != leaf.origin.key[-1]
    return next(filter(None, reversed(arguments) if is_item else arguments), None)


def cancellation(rival: Override, sweep: Override, where: str = "") -> str:
    """The message for an argument that takes the place of a swept value."""
    return (
        f"{rival.word} would cancel the sweep {sweep.word}{where}, so cases would be named for values that they "
        "do not have. Give only one of the two, or use separate commands"
    )


def unreached(benchmark: Node, wholes: Iterable[Node]) -> Iterator[Origin]:
    """The origin of each value that an argument wrote into a benchmark, and that none of these variants has."""
    given = [leaf.origin for _, leaf in benchmark.leaves() if leaf.origin.argument and leaf.value is not None]
    if not given:
        return
    origins = [origin for whole in wholes for _, leaf in whole.leaves() for origin in leaf.history]
    arrived = {(origin.argument.position, origin.inner_key) for origin in origins if origin.argument}
    for origin in given:
        if origin.argument and (origin.argument.position, origin.inner_key) not in arrived:
            yield origin
