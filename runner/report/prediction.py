"""The sum of a call's parts and the speed-ups that their variants predict, as small tables for every format."""

import shlex
from collections.abc import Iterator
from typing import Any

from runner.report.rows import subject_in
from runner.report.tables import Column, describe_change, filled, speedup_column
from runner.report.why import Panel
from runner.results.credit import warns_of
from runner.results.folder import Run
from runner.results.prediction import Gain, Prediction, predictions_of
from runner.textfiles import printable
from runner.units import abridged, counted, format_time

_CLOSE = 0.25  # of the whole call's time
_NAMED_PARTS = 3
_WORTH_A_RANGE = 0.05


def _sum_panel(prediction: Prediction, subject: str) -> Panel:
    parts, whole_us, sum_us = prediction.parts, prediction.whole_us, prediction.sum_us
    if not sum_us:
        return Panel(f"{subject}: its parts have no sum, since {prediction.why_no_whole or 'none has a time'}.", [])
    heading = f"{subject}: its parts add up to {format_time(sum_us)}"
    codes = prediction.warning_codes
    notes = [printable(f"These figures rest on a time that {warns_of(codes)}.")] if codes else []
    if whole_us is None:
        heading += f". There is no whole call to set that beside, since {prediction.why_no_whole}."
    else:
        heading += f", which is {sum_us / whole_us:.0%} of the {format_time(whole_us)} that the whole call takes."
        if sum_us < (1 - _CLOSE) * whole_us:
            notes.append(
                "The rest is in ops that were left out, in Python, and in caches that are colder in the model "
                "(try measure.cache=cold). Or the machine changed speed (try rounds=3)."
            )
        elif sum_us > (1 + _CLOSE) * whole_us:
            notes.append(
                "The parts are slower alone than in the call, or the machine changed speed. So predictions go by "
                "shares of the sum."
            )
    if unmeasured := sum(part.unmeasured_calls for part in parts):
        notes.append(f"The sum lacks {counted(unmeasured, 'call')} whose case has no time.")
    columns = [
        Column("share", [f"{part.total_us / max(whole_us or 0, sum_us):.1%}" for part in parts]),
        Column("time × calls", [format_time(part.total_us) if part.total_us else "" for part in parts]),
        Column("calls", [f"{part.calls:,}" for part in parts]),
        Column("part", [printable(part.bench) for part in parts], numeric=False),
    ]
    return Panel(printable(heading), columns, notes)


def _remarks(prediction: Prediction, gain: Gain) -> str:
    if gain.why_none:
        return gain.why_none
    remarks = []
    least, most = prediction.speedup_of(gain), prediction.speedup_by_shares(gain)
    if gain.is_within_noise:
        remarks.append("within noise")
    elif least and most and abs(most / least - 1) > _WORTH_A_RANGE:
        remarks.append(f"up to {describe_change(1 / most)}, if the parts take longer in the call")
    if not gain.is_checked:
        remarks.append("not checked")
    if gain.kept_calls:
        remarks.append(f"no case for {counted(gain.kept_calls, 'call')}")
    if gain.warning_codes:
        remarks.append(warns_of(gain.warning_codes))
    return "; ".join(remarks)


def _confirming_command(prediction: Prediction) -> str:
    file = next((word for word in prediction.run.info.command if word.endswith((".yaml", ".yml"))), "FILE")
    return shlex.join(["kernrig", "ab", "git:HEAD", ".", file, f"bench={prediction.whole}"])


def _gains_panel(prediction: Prediction, subject: str) -> Panel:
    gains = sorted(prediction.gains, key=lambda gain: -(prediction.speedup_of(gain) or 0))
    speedups = [prediction.speedup_of(gain) for gain in gains]
    columns = [
        Column("variant", [printable(gain.variant) for gain in gains], numeric=False),
        Column("in", [printable(abridged(gain.benches, _NAMED_PARTS)) for gain in gains], numeric=False),
        speedup_column("there", [gain.old_us / gain.new_us if gain.new_us else None for gain in gains]),
        speedup_column("whole call", speedups),
        Column("remarks", [printable(_remarks(prediction, gain)) for gain in gains], numeric=False),
    ]
    note = (
        "This is a prediction, from parts that were timed alone. To confirm it, put the variant into the model "
        f"without committing that, and run: {_confirming_command(prediction)}"
    )
    return Panel(printable(f"{subject}: predicted speed-ups."), filled(columns), [printable(note)])


def gain_lines(prediction: Prediction) -> Iterator[str]:
    """Yield a sentence for each variant that has a prediction."""
    for gain in prediction.gains:
        if speedup := prediction.speedup_of(gain):
            text = f"predicted with {gain.variant} in {', '.join(gain.benches)}: {describe_change(1 / speedup)}"
            yield printable("; ".join(filter(None, [text, _remarks(prediction, gain)])))


def prediction_data(prediction: Prediction) -> dict[str, Any]:
    """A prediction as JSON has it."""
    host, device = prediction.place
    return {
        "run": prediction.run.id,
        "whole": prediction.whole,
        "host": host,
        "device": device,
        "whole_us": prediction.whole_us,
        "sum_us": prediction.sum_us,
        "why_no_whole": prediction.why_no_whole,
        "warning_codes": prediction.warning_codes,
        "parts": [part._asdict() for part in prediction.parts],
        "gains": [{**gain._asdict(), "speedup": prediction.speedup_of(gain)} for gain in prediction.gains],
    }


def prediction_panels(runs: list[Run]) -> Iterator[Panel]:
    """Yield a panel of the sum of each call's parts, and one of their variants if they have any."""
    predictions = predictions_of(runs)
    has_several_places = len({prediction.place for prediction in predictions}) > 1
    for prediction in predictions:
        subject = subject_in(runs, prediction.run, prediction.whole)
        subject += f" on {' '.join(prediction.place)}" if has_several_places else ""
        yield _sum_panel(prediction, subject)
        if prediction.gains and prediction.whole_us:
            yield _gains_panel(prediction, subject)
