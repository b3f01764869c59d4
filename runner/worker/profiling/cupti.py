"""CUPTI's range profiler through ctypes, since no Python package binds it. Profile mode never imports this."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from ctypes import c_char_p, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_void_p
from functools import cache
from typing import Any, NamedTuple

INVALID_PARAMETER, INVALID_METRIC_NAME = 1, 17
RANGE_PROFILER, USER_RANGE, USER_REPLAY = 0, 2, 3
MAX_PASSES = 200

Hold = Callable[[], AbstractContextManager[None]]  # keeps the GPU from starting until the block is left

_HOST = {"pHostObject": c_void_p}
_RANGE = {"pRangeProfilerObject": c_void_p}
_METRICS = {"ppMetricNames": c_void_p, "numMetrics": c_size_t}
_DATA = {"pCounterDataImage": c_void_p, "counterDataImageSize": c_size_t}
_CONFIG = {"configImageSize": c_size_t, "pConfigImage": c_void_p}

# Each call takes one struct. These are its fields after structSize and pPriv.
CALLS: dict[str, dict[str, Any]] = {
    "Profiler_Initialize": {},
    "Profiler_DeInitialize": {},
    "Device_GetChipName": {"deviceIndex": c_size_t, "pChipName": c_char_p},
    "Profiler_Host_Initialize": {
        "profilerType": c_int, "pChipName": c_char_p, "pCounterAvailabilityImage": c_void_p, **_HOST,
    },
    "Profiler_Host_Deinitialize": _HOST,
    "Profiler_Host_ConfigAddMetrics": {**_HOST, **_METRICS},
    "Profiler_Host_GetConfigImageSize": {**_HOST, "configImageSize": c_size_t},
    "Profiler_Host_GetConfigImage": {**_HOST, **_CONFIG},
    "Profiler_Host_GetNumOfPasses": {**_CONFIG, "numOfPasses": c_size_t},
    "Profiler_Host_EvaluateToGpuValues": {
        **_HOST, **_DATA, "rangeIndex": c_size_t, **_METRICS, "pMetricValues": c_void_p,
    },
    "RangeProfiler_Enable": {"ctx": c_void_p, **_RANGE},
    "RangeProfiler_Disable": _RANGE,
    "RangeProfiler_GetCounterDataSize": {
        **_RANGE, "pMetricNames": c_void_p, "numMetrics": c_size_t, "maxNumOfRanges": c_size_t,
        "maxNumRangeTreeNodes": c_uint32, "counterDataSize": c_size_t,
    },
    "RangeProfiler_CounterDataImage_Initialize": {**_RANGE, "counterDataSize": c_size_t, "pCounterData": c_void_p},
    "RangeProfiler_SetConfig": {
        **_RANGE, "configSize": c_size_t, "pConfig": c_void_p, "counterDataImageSize": c_size_t,
        "pCounterDataImage": c_void_p, "range": c_int, "replayMode": c_int, "maxRangesPerPass": c_size_t,
        "numNestingLevels": c_uint16, "minNestingLevel": c_uint16, "passIndex": c_size_t,
        "targetNestingLevel": c_uint16,
    },
    "RangeProfiler_Start": _RANGE,
    "RangeProfiler_PushRange": {**_RANGE, "pRangeName": c_char_p},
    "RangeProfiler_PopRange": _RANGE,
    "RangeProfiler_Stop": {
        **_RANGE, "passIndex": c_size_t, "targetNestingLevel": c_size_t, "isAllPassSubmitted": c_uint8,
    },
    "RangeProfiler_DecodeData": {**_RANGE, "numOfRangeDropped": c_size_t},
    "RangeProfiler_GetCounterDataInfo": {**_DATA, "numTotalRanges": c_size_t},
}  # fmt: skip


class CuptiError(Exception):
    """A failure of CUPTI. `code` is the CUptiResult, where a call returned one."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


@cache
def struct(call: str) -> Any:
    """The ctypes class of a call's struct of parameters."""
    fields = {"structSize": c_size_t, "pPriv": c_void_p, **CALLS[call]}
    return type(f"CUpti_{call}_Params", (ctypes.Structure,), {"_fields_": list(fields.items())})


def struct_size(call: str) -> int:
    """A call's structSize. CUPTI counts to the end of the last field, without the padding after it."""
    last = getattr(struct(call), struct(call)._fields_[-1][0])
    return int(last.offset + last.size)


def load_library() -> ctypes.CDLL:
    """Load libcupti. It is the copy that torch has mapped, if any, since two in one process do not work."""
    with open("/proc/self/maps") as lines:
        mapped = next((line[line.index("/") :].strip() for line in lines if "/libcupti.so" in line), None)
    try:
        if mapped is None:
            from cuda.pathfinder import load_nvidia_dynamic_lib

            mapped = load_nvidia_dynamic_lib("cupti").abs_path
        return ctypes.CDLL(mapped)
    except (ImportError, OSError, RuntimeError) as error:
        raise CuptiError("libcupti was not found. Install it with: pip install nvidia-cuda-cupti") from error


def current_context() -> int:
    """The address of this thread's CUDA context."""
    context = c_void_p()
    if ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) or not context.value:
        raise CuptiError("this thread has no CUDA context")
    return context.value


def _strings(names: Sequence[str]) -> Any:
    return (c_char_p * len(names))(*(name.encode() for name in names))


class CounterPlan(NamedTuple):
    """How a chip collects some metrics. Making one needs no GPU."""

    host: int
    metrics: list[str]  # those that the chip has
    image: Any
    passes: int


class Cupti:
    """The calls of the range profiler, on a loaded libcupti."""

    def __init__(self, library: Any) -> None:
        self._library = library

    def call(self, name: str, **fields: Any) -> Any:
        """Make a call with these fields in its struct, and give the struct as CUPTI left it.

        Arrays are passed by address, so the caller keeps them for as long as CUPTI does.
        """
        function = "cupti" + name.replace("_", "")
        if not hasattr(self._library, function):
            raise CuptiError(f"this CUPTI has no {function}. Install a torch that is built for CUDA 12.8 or later")
        values = {
            field: ctypes.addressof(value) if isinstance(value, ctypes.Array) else value
            for field, value in fields.items()
        }
        parameters = struct(name)(structSize=struct_size(name), **values)
        if code := getattr(self._library, function)(ctypes.byref(parameters)):
            raise CuptiError(f"{function} returned {code}", code)
        return parameters

    def _clean_up(self, name: str, **fields: Any) -> None:
        with suppress(CuptiError):  # it must not hide the first error, nor cost values that are already read
            self.call(name, **fields)

    @contextmanager
    def profiling(self, device_index: int) -> Iterator[str]:
        """Initialise the profiler, and give the chip's name. Asking for that after a failed initialisation crashes."""
        self.call("Profiler_Initialize")
        try:
            yield self.call("Device_GetChipName", deviceIndex=device_index).pChipName.decode()
        finally:
            self._clean_up("Profiler_DeInitialize")

    @contextmanager
    def _host_object(self, chip: str, metrics: Sequence[str]) -> Iterator[int]:
        host = self.call("Profiler_Host_Initialize", profilerType=RANGE_PROFILER, pChipName=chip.encode()).pHostObject
        try:
            if metrics:  # in one call, or each would get passes of its own
                names = _strings(metrics)
                self.call(
                    "Profiler_Host_ConfigAddMetrics", pHostObject=host, ppMetricNames=names, numMetrics=len(names)
                )
            yield host
        finally:
            self._clean_up("Profiler_Host_Deinitialize", pHostObject=host)

    def _has_metric(self, chip: str, metric: str) -> bool:
        """Whether a chip has a metric.

        It is tried on a host object of its own, since an unknown name spoils the one that it is added to.
        """
        try:
            with self._host_object(chip, [metric]):
                return True
        except CuptiError as error:
            if error.code not in (INVALID_PARAMETER, INVALID_METRIC_NAME):
                raise
            return False

    @contextmanager
    def plan(self, chip: str, metrics: Sequence[str]) -> Iterator[CounterPlan]:
        """Plan the passes for those of `metrics` that the chip has."""
        known = [metric for metric in metrics if self._has_metric(chip, metric)]
        with self._host_object(chip, known) as host:
            image, passes = None, 0
            if known:
                size = self.call("Profiler_Host_GetConfigImageSize", pHostObject=host).configImageSize
                image = (c_uint8 * size)()
                self.call("Profiler_Host_GetConfigImage", pHostObject=host, configImageSize=size, pConfigImage=image)
                passes = self.call("Profiler_Host_GetNumOfPasses", configImageSize=size, pConfigImage=image).numOfPasses
            yield CounterPlan(host, known, image, passes)

    def _configure(self, profiler: dict[str, int], plan: CounterPlan, names: Any) -> Any:
        """Configure the profiler for one range, and give the image that its counter data goes into."""
        size = self.call(
            "RangeProfiler_GetCounterDataSize",
            **profiler, pMetricNames=names, numMetrics=len(names), maxNumOfRanges=1, maxNumRangeTreeNodes=1,
        ).counterDataSize  # fmt: skip
        data = (c_uint8 * size)()
        self.call("RangeProfiler_CounterDataImage_Initialize", **profiler, counterDataSize=size, pCounterData=data)
        self.call(
            "RangeProfiler_SetConfig",
            **profiler, configSize=len(plan.image), pConfig=plan.image, counterDataImageSize=size,
            pCounterDataImage=data, range=USER_RANGE, replayMode=USER_REPLAY, maxRangesPerPass=1,
            numNestingLevels=1, minNestingLevel=1, passIndex=0, targetNestingLevel=1,
        )  # fmt: skip
        return data

    def _run_pass(self, profiler: dict[str, int], work: Callable[[], None], hold: Hold) -> bool:
        """Run `work` in a range, and tell whether that was the last pass.

        `hold` is round the range alone, since starting and stopping wait for the GPU.
        """
        self.call("RangeProfiler_Start", **profiler)
        with ExitStack() as on_failure, hold():
            on_failure.callback(self._clean_up, "RangeProfiler_Stop", **profiler)
            self.call("RangeProfiler_PushRange", **profiler, pRangeName=b"kernrig")
            work()
            self.call("RangeProfiler_PopRange", **profiler)
            on_failure.pop_all()
        return bool(self.call("RangeProfiler_Stop", **profiler).isAllPassSubmitted)

    def measure(
        self,
        plan: CounterPlan,
        context: int,
        prepare: Callable[[], None],
        work: Callable[[], None],
        hold: Hold,
        wait: Callable[[], None],
    ) -> dict[str, float]:
        """Replay `work` until every counter has had its pass, and give the values by metric."""
        names = _strings(plan.metrics)
        profiler = {"pRangeProfilerObject": self.call("RangeProfiler_Enable", ctx=context).pRangeProfilerObject}
        try:
            data = self._configure(profiler, plan, names)
            for _ in range(limit := max(MAX_PASSES, 2 * plan.passes)):
                prepare()
                finished = self._run_pass(profiler, work, hold)
                wait()
                if finished:
                    break
            else:
                raise CuptiError(f"CUPTI still wanted more after {limit} passes. Ask for fewer counters")
            dropped = self.call("RangeProfiler_DecodeData", **profiler).numOfRangeDropped
            image = {"pCounterDataImage": data, "counterDataImageSize": len(data)}
            if dropped or self.call("RangeProfiler_GetCounterDataInfo", **image).numTotalRanges != 1:
                raise CuptiError("CUPTI did not record the call. Check that it launches work on this GPU")
            values = (ctypes.c_double * len(names))()
            self.call(
                "Profiler_Host_EvaluateToGpuValues",
                pHostObject=plan.host, **image, rangeIndex=0, ppMetricNames=names, numMetrics=len(names),
                pMetricValues=values,
            )  # fmt: skip
            return dict(zip(plan.metrics, values, strict=True))
        finally:
            self._clean_up("RangeProfiler_Disable", **profiler)
