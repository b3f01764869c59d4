"""Published peak rates of GPUs in TFLOP/s (TOP/s for int8): dense, at the boost clock, and with tensor cores.

NVIDIA's sheets often give the figure with 2:4 sparsity, which is twice the dense one.
"""

import re
from typing import NamedTuple


class _Peaks(NamedTuple):
    """One GPU's peak rate for each dtype, or None where it has none."""

    pattern: str  # in the device's name
    source: str
    float64: float | None
    float32: float
    tf32: float | None
    float16: float
    bfloat16: float | None
    int8: float | None
    float8: float | None = None
    float4: float | None = None


# The first that matches counts. A GeForce's figure for float16 is with float16 sums, which is the higher one.
_PEAKS = (
    _Peaks(r"V100S", "NVIDIA V100 datasheet", 8.2, 16.4, None, 130, None, None),
    _Peaks(r"V100-PCIE", "NVIDIA V100 datasheet", 7, 14, None, 112, None, None),
    _Peaks(r"V100-SXM2", "NVIDIA V100 datasheet", 7.8, 15.7, None, 125, None, None),
    _Peaks(r"T4", "NVIDIA T4 datasheet", None, 8.1, None, 65, None, 130),
    _Peaks(r"A100", "NVIDIA A100 datasheet", 19.5, 19.5, 156, 312, 312, 624),
    _Peaks(r"A10", "NVIDIA A10 datasheet", None, 31.2, 62.5, 125, 125, 250),
    _Peaks(r"A30", "NVIDIA A30 datasheet", 10.3, 10.3, 82, 165, 165, 330),
    _Peaks(r"A40", "NVIDIA A40 datasheet", None, 37.4, 74.8, 149.7, 149.7, 299.3),
    _Peaks(r"L4", "NVIDIA L4 datasheet", None, 30.3, 60, 121, 121, 242.5, 242.5),
    _Peaks(r"L40S", "NVIDIA L40S datasheet", None, 91.6, 183, 362.05, 362.05, 733, 733),
    _Peaks(r"L40", "NVIDIA L40 datasheet", None, 90.5, 90.5, 181.05, 181.05, 362, 362),
    _Peaks(r"H100 PCIe", "NVIDIA H100 datasheet", 51, 51, 378, 756.5, 756.5, 1513, 1513),
    _Peaks(r"H[12]00 NVL", "NVIDIA H100 and H200 datasheets", 60, 60, 417.5, 835.5, 835.5, 1670.5, 1670.5),
    _Peaks(r"H100|G?H200", "NVIDIA H100, H200 and GH200 datasheets", 67, 67, 494.5, 989.5, 989.5, 1979, 1979),
    _Peaks(r"GB200", "NVIDIA Blackwell datasheet", 40, 80, 1250, 2500, 2500, 5000, 5000, 10000),
    _Peaks(r"B200", "NVIDIA Blackwell datasheet", 37, 75, 1100, 2250, 2250, 4500, 4500, 9000),
    _Peaks(r"RTX 3090$", "NVIDIA Ampere GA102 whitepaper", None, 35.6, 35.6, 142, 71, 284),
    _Peaks(r"RTX 4090$", "NVIDIA Ada architecture whitepaper", None, 82.6, 82.6, 330.3, 165.2, 660.6, 660.6),
    _Peaks(r"RTX 5090$", "NVIDIA RTX Blackwell whitepaper", None, 104.8, 104.8, 419, 209.5, 838, 838, 1676),
)
_COLUMNS = {"complex64": "float32", "complex128": "float64", "uint8": "int8"}


def peak_tflops(device_name: str | None, dtype: str | None) -> float | None:
    """Look up a GPU's published peak for a dtype.

    It is None for a device or a dtype that is not listed, and for a slice of a GPU.
    """
    if not device_name or not dtype or re.search(r"MIG|GRID|-\d+[ABCQ]$", device_name):
        return None
    peaks = next((row for row in _PEAKS if re.search(rf"\b({row.pattern})\b", device_name)), None)
    peak: float | None = getattr(peaks, _COLUMNS.get(dtype, dtype.partition("_")[0]), None)
    return peak


def headroom(device_name: str | None) -> float:
    """How many times its published peak a device may reach. A GeForce raises its clock well above the rated boost."""
    return 1.3 if "RTX" in (device_name or "") else 1.0
