"""All that a kind of benchmark from another package imports of kernrig. docs/kinds.md shows how to write one.

Both halves of a kind import this module. The names for the worker's half need torch, so each is loaded when it is
first asked for, and the supervisor's half stays free of torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from runner.config.axes import AxisKey
from runner.config.benchmark import Benchmark, Problems, TensorBenchmark, Uses
from runner.config.fields import (
    AxisValues,
    Count,
    Expression,
    File,
    Files,
    Flag,
    Folder,
    Function,
    Listed,
    Seconds,
    Text,
)
from runner.errors import BadValue, Skip, Unfit
from runner.expressions import NeedsData, Scope
from runner.plan.kind import Examination, Kind, Needs, Site, TensorKind
from runner.protocol import DiscoveredCase, Discovery, ExtensionSource, KernelSource, Signature, Source
from runner.results.records import Method, Metrics
from runner.results.warnings import CaseWarning
from runner.stats.summary import Waiting
from runner.units import AxisValue, abridged

__all__ = [  # noqa: RUF022
    # The spec
    "Benchmark", "TensorBenchmark", "AxisKey", "Problems", "Uses",
    # The types of its keys
    "AxisValues", "Count", "Expression", "File", "Files", "Flag", "Folder", "Function", "Listed", "Seconds", "Text",
    # The kind, and what its methods take and return
    "Kind", "TensorKind", "Needs", "Site", "Examination", "Scope", "Waiting",
    "Source", "KernelSource", "ExtensionSource", "Signature",
    # For both halves
    "Metrics", "Method", "CaseWarning", "BadValue", "Unfit", "Skip", "NeedsData", "abridged",
    # For a kind that discovers its cases
    "Discovery", "DiscoveredCase", "AxisValue",
    # For the worker's half only
    "Workload", "Call", "Context", "Timed", "Inputs", "Tensors", "Bound", "Device", "ProcessGroups",
    "CallWorkload", "Measure",
]  # fmt: skip

_WORKER_MODULES = {
    "Bound": "runner.worker.inputs.modules",
    "Call": "runner.worker.description",
    "CallWorkload": "runner.worker.call_workload",
    "Context": "runner.worker.context",
    "Device": "runner.worker.device",
    "Inputs": "runner.worker.inputs.tensors",
    "Measure": "runner.worker.workload",
    "ProcessGroups": "runner.worker.distributed",
    "Tensors": "runner.worker.inputs.bits",
    "Timed": "runner.worker.device",
    "Workload": "runner.worker.workload",
}

if TYPE_CHECKING:
    from runner.worker.call_workload import CallWorkload
    from runner.worker.context import Context
    from runner.worker.description import Call
    from runner.worker.device import Device, Timed
    from runner.worker.distributed import ProcessGroups
    from runner.worker.inputs.bits import Tensors
    from runner.worker.inputs.modules import Bound
    from runner.worker.inputs.tensors import Inputs
    from runner.worker.workload import Measure, Workload
else:  # a type checker that saw this function would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _WORKER_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_WORKER_MODULES[name]), name)
