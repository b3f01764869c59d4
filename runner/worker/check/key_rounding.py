"""The rule that lets a key of `expect` pass beyond its tolerance: rounding of the values that it reads moves it as far.

A tolerance follows the size of the expected value, which says nothing where the key's terms cancel. Their sizes are
the code's own choice, so a pass proves nothing if it would hide the very value that is expected.
"""

from dataclasses import replace

import torch

from runner.worker.check.compare import Closeness, compare
from runner.worker.check.criteria import whole
from runner.worker.check.outputs import ZEROS, Derivation, Slices, abs_errors, as_dense, as_floats, is_numeric
from runner.worker.check.sensitivity import rounding_error
from runner.worker.check.tolerances import Bounds, Tolerance, epsilon

_SCATTER_ULPS = 2.0  # errors of one rounding each add up to about a tenth of what so many do
_TELLING_SHARE = 0.4  # of the expected values
_TELLING_SCALE = 0.05  # an answer that is off by this share must not pass for rounding


def with_key_rounding(
    name: str, actual: torch.Tensor, expected: Slices, tolerance: Tolerance, closeness: Closeness, key: Derivation
) -> tuple[Closeness, str]:
    """Judge a key that is beyond its tolerance again. Also say why it proves nothing, if that is so."""
    if not (closeness.differing and tolerance.rtol and tolerance.atol is None and (moves := key.moves())):
        return closeness, ""
    wanted = as_floats(whole(expected).cpu())
    errors = abs_errors(wanted, actual)
    noise = rounding_error(torch.float64) * torch.maximum(moves.scattered, moves.aligned)  # of working out the key
    is_zero = wanted.abs() <= noise

    # The errors of a long computation follow the expected value, so only a 0 needs room for them here.
    ulp = max(epsilon(tolerance.precision), epsilon(tolerance.rounding or torch.float64))
    rtol = tolerance.rtol if tolerance.has_own_rtol else max(tolerance.rtol, _SCATTER_ULPS * ulp)
    likely = tolerance.slack * moves.scattered * torch.where(is_zero, rtol, min(rtol, _SCATTER_ULPS * ulp))
    alike = max(ulp, rounding_error(tolerance.precision))
    allowed = torch.maximum(likely, moves.aligned * torch.where(is_zero, alike, ulp).clamp(max=rtol))

    is_beyond = errors > Bounds(closeness.rtol, closeness.atol).allowed_errors(wanted)
    is_excused = is_beyond & (errors <= allowed)
    if not is_excused.any():
        return replace(closeness, problem=f"{closeness.problem}. Rounding explains up to {allowed.max():.2g}"), ""
    rest = compare(name, torch.where(is_excused, wanted, actual), expected, tolerance)
    judged = replace(closeness, problem=rest.problem, atol=max(closeness.atol, float(errors[is_excused].max())))

    sized = is_excused & ~is_zero
    is_hidden = bool(errors[sized].norm() > _TELLING_SHARE * wanted[~is_zero].nan_to_num(0, 0, 0).norm())
    if not is_hidden:
        # An answer of zeros shows how far a wrong scale moves the key, which may be not at all.
        of_zeros = key.idle()[ZEROS]
        size = (abs_errors(wanted, as_dense(of_zeros)) if is_numeric(of_zeros) else wanted.abs()).nan_to_num(0, 0)
        is_scaled = is_excused & (size > noise)
        # Errors that are all alike, as from a rounded mean, look like a wrong scale.
        is_alike = is_scaled & (errors > likely) & (errors > tolerance.slack_rtol * size)
        is_hidden = bool(is_alike.any() or errors[is_scaled].norm() > _TELLING_SCALE * size.norm())
    why = f"{name} is off by {closeness.error_max:.2g}, but rounding of its terms could do that. Set check.atol"
    return judged, why if is_hidden else ""
