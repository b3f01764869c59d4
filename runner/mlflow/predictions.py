"""What the parts of a captured call predict for the whole, as the text of a tag."""

from runner.report.prediction import gain_lines
from runner.results.credit import warns_of
from runner.results.folder import Run
from runner.results.prediction import Prediction, predictions_of


def _in_words(prediction: Prediction, whole_us: float) -> str:
    share = f"its measured parts add up to {prediction.sum_us / whole_us:.0%} of it"
    if prediction.warning_codes:
        share += f", by a time that {warns_of(prediction.warning_codes)}"
    return " ".join(f"{line[0].upper()}{line[1:]}." for line in (share, *gain_lines(prediction)))


def predictions_in_words(run: Run) -> dict[tuple[str, str, str], str]:
    """The prediction for each whole call that has a time, by its benchmark, host and device."""
    return {
        (prediction.whole, *prediction.place): _in_words(prediction, prediction.whole_us)
        for prediction in predictions_of([run])
        if prediction.whole_us
    }
