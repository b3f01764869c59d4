"""What the parts of a captured call predict for the whole, as the text of a tag."""

from runner.metrics import format_speedup
from runner.results.folder import Run
from runner.results.prediction import Prediction, predictions_of
from runner.units import abridged

_NAMED_PARTS = 3


def _in_words(prediction: Prediction, whole_us: float) -> str:
    gains = []
    for gain in sorted(prediction.gains, key=lambda gain: -(prediction.speedup_of(gain) or 0)):
        if speedup := prediction.speedup_of(gain):
            text = f"{format_speedup(speedup)} with {gain.variant} in {abridged(gain.benches, _NAMED_PARTS)}"
            text += " (within noise)" if gain.is_within_noise else ""
            gains.append(text if gain.is_checked else f"{text} (not checked)")
    share = f"Its measured parts add up to {prediction.sum_us / whole_us:.0%} of it."
    return f"Predicted: {'; '.join(gains)}. {share}" if gains else share


def predictions_in_words(run: Run) -> dict[tuple[str, str, str], str]:
    """The prediction for each whole call that has a time, by its benchmark, host and device."""
    return {
        (prediction.whole, *prediction.place): _in_words(prediction, prediction.whole_us)
        for prediction in predictions_of([run])
        if prediction.whole_us
    }
