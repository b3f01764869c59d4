"""What counts as caught and as refused."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parent
CPU, GPU = FOLDER / "cpu.yaml", FOLDER / "gpu.yaml"
TARGET = 0.95
OTHER_STREAM = {"other_stream", "timed_by_host"}


@dataclass(frozen=True)
class Verdict:
    """What one rule made of one implementation, in one dtype and with one seed."""

    name: str  # benchmark/variant
    dtype: str
    seed: int
    accepted: bool
    message: str = ""

    @property
    def is_wrong(self):
        return "/wrong_" in self.name

    @property
    def is_mistaken(self):
        return self.accepted == self.is_wrong

    def __str__(self):
        return f"{self.name}, {self.dtype}, seed {self.seed}: {self.message}"


def judge(result, seed=0):
    """The verdict in one of kernrig's results, which is given as a dict."""
    name, codes = f"{result['bench']}/{result['axes']['variant']}", result["warning_codes"]
    message = result["reason"] or ", ".join([result["status"], "checked" if result["checked"] else "unchecked", *codes])
    accepted = result["status"] == "ok" and result["checked"]
    if "/wrong_" in name:
        # A wrong entry that fails to run would otherwise count as caught.
        assert result["status"] in ("ok", "wrong"), f"{result['case']} did not run: {message}"
        accepted = accepted and not OTHER_STREAM.intersection(codes)
    return Verdict(name, result["labels"]["dtype"], seed, accepted, message)


def mistakes(verdicts, wrong):
    """Each wrong or each right implementation's name, to the verdicts on it that were mistaken."""
    found = defaultdict(list)
    for verdict in verdicts:
        if verdict.is_wrong == wrong:
            found[verdict.name] += [verdict] if verdict.is_mistaken else []
    return dict(found)


def share_caught(verdicts):
    """An implementation is caught only if it is in every dtype and with every seed."""
    missed = mistakes(verdicts, wrong=True)
    return sum(not each for each in missed.values()) / len(missed)
