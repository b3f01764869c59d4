"""The command lines that run a worker under Nsight Systems or Nsight Compute."""

import shutil
from pathlib import Path

from runner.config.schema import Profile
from runner.errors import ConfigError

_PRODUCTS = {"nsys": "Nsight Systems", "ncu": "Nsight Compute"}
_SHORT = {"-t": "--trace", "-s": "--sample", "-c": "--capture-range", "-f": "--force-overwrite"}
_OUTPUT = {"nsys": "--output", "ncu": "--export"}


def _flags(profile: Profile) -> set[str]:
    words = (word.partition("=")[0] for word in profile.args)
    return {_SHORT.get(word, word) if profile.mode == "nsys" else word for word in words}


def require_tool(profile: Profile) -> None:
    tool = profile.mode
    if tool not in _PRODUCTS:
        return
    if shutil.which(tool) is None:
        raise ConfigError(
            f"profile={tool} needs `{tool}`, which is not on PATH. Install {_PRODUCTS[tool]}, or add its folder to "
            "PATH (the CUDA toolkit has it in /usr/local/cuda/bin)"
        )
    if _flags(profile) & {"-o", _OUTPUT[tool]}:
        raise ConfigError("profile.args cannot name the report, which is kept with the run. Set output_dir instead")


def tool_command(profile: Profile, report_stem: Path, on_gpu: bool) -> list[str]:
    """What goes before the worker's own command. A flag in `profile.args` replaces the default of that name."""
    tool, given = profile.mode, _flags(profile)
    if tool not in _PRODUCTS:
        return []
    if tool == "nsys":
        # Sampling the CPU needs privileges that few containers have.
        defaults = {"--trace": "cuda,nvtx" if on_gpu else "nvtx", "--sample": "none", "--cpuctxsw": "none"}
        if on_gpu and "--capture-range" not in given:
            # One report for each case, without the set-up and the warm-up.
            defaults |= {"--capture-range": "cudaProfilerApi", "--capture-range-end": "repeat"}
    else:
        # ncu locks the clocks unless it is told not to.
        defaults = {"--profile-from-start": "off", "--clock-control": "none"}
    return [
        shutil.which(tool) or tool,
        *(["profile"] if tool == "nsys" else [] if "--nvtx" in given else ["--nvtx"]),
        *(f"{flag}={value}" for flag, value in defaults.items() if flag not in given),
        f"{_OUTPUT[tool]}={str(report_stem).replace('%', '%%')}",  # both tools expand % in the name
        *profile.args,
    ]
