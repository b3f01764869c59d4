"""The architecture that code is compiled for, and nvcc's flags for it."""

import re
from collections.abc import Sequence

from runner.worker.building.program import has_option

_FIRST_WITH_OWN_FEATURES = 90
_ARCH = ("-arch", "--gpu-architecture")
_SPECIFIC = re.compile(r"(?:-arch|--gpu-architecture)=sm_(\d+[af])")
_GENCODE = ("-gencode", "--generate-code")
_CODES = re.compile(r"(?:-gencode|--generate-code)=.*?arch=(\w+),\s*code=(.*)")


def target_of(capability: int) -> str:
    """Such as 80 or 90a. Only the `a` target has wgmma and its like, and code that tests for them falls back."""
    return f"{capability}a" if capability >= _FIRST_WITH_OWN_FEATURES else str(capability)


def gencode(target: str) -> str:
    return f"-gencode=arch=compute_{target},code=sm_{target}"


def _for_the_gpu(options: list[str], capability: int) -> list[str]:
    """Of the machine code that -gencode asks for, only what this GPU would run. A kernel is one cubin."""
    named = [found for option in options if (found := _CODES.fullmatch(option))]
    codes = [
        (int(number), letter, found[1])
        for found in named
        for number, letter in re.findall(r"sm_(\d+)([af]?)", found[2])
    ]
    runs = [
        (number, letter, virtual)
        for number, letter, virtual in codes
        if number == capability or (letter != "a" and number < capability and number // 10 == capability // 10)
    ]
    if not runs:
        return options
    number, letter, virtual = max(runs, key=lambda code: (code[0], code[1] == "a", code[1]))
    return [
        *(each for each in options if not _CODES.fullmatch(each)),
        f"-gencode=arch={virtual},code=sm_{number}{letter}",
    ]


def with_target(options: Sequence[str], capability: int, default: Sequence[str]) -> list[str]:
    """nvcc's options, with the flags of `default` if they name no architecture.

    nvcc's own -arch=sm_90a also assembles the code for plain sm_90, which fails on what only sm_90a has.
    """
    joined: list[str] = []
    for option in options:
        joined.append(f"{joined.pop()}={option}" if joined and joined[-1] in (*_ARCH, *_GENCODE) else option)
    # For nvcc these are several targets, or whichever GPUs it finds. Only the one that this GPU would run is built.
    words = {"native": capability, "all": capability, "all-major": capability // 10 * 10}
    meant = {f"{flag}={word}": f"-arch=sm_{target}" for flag in _ARCH for word, target in words.items()}
    joined = [meant.get(option, option) for option in _for_the_gpu(joined, capability)]
    if not has_option(joined, *_ARCH, *_GENCODE):
        joined += default
    if has_option(joined, "-code", "--gpu-code", "-dlto", "--dlink-time-opt"):  # nvcc takes these only with -arch
        return joined
    return [gencode(found[1]) if (found := _SPECIFIC.fullmatch(option)) else option for option in joined]
