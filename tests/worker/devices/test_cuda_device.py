"""The real CudaDevice over stand-ins for the driver, so that its lines run and keep to torch's signatures."""

import gc
import sys
import warnings
from types import SimpleNamespace
from unittest.mock import MagicMock, create_autospec

import pynvml
import pytest
import torch

from runner.worker.devices import gate, nvml
from runner.worker.devices.cuda import CudaDevice
from runner.worker.devices.gpu import NoGate, Reading

PROPERTIES = SimpleNamespace(
    major=9, minor=0, L2_cache_size=4096, uuid="1234", pci_domain_id=0, pci_bus_id=0x1B, pci_device_id=0
)


@pytest.fixture
def cuda(monkeypatch):
    names = "set_device get_device_properties set_stream synchronize empty_cache memory_allocated graph"
    fake = SimpleNamespace()
    for name in [*names.split(), "max_memory_allocated", "reset_peak_memory_stats", "Stream", "Event", "CUDAGraph"]:
        setattr(fake, name, create_autospec(getattr(torch.cuda, name)) if name.islower() else MagicMock())
        monkeypatch.setattr(torch.cuda, name, getattr(fake, name))
    fake.get_device_properties.return_value = PROPERTIES
    fake.graph.return_value.__exit__.return_value = False
    fake.cupy = MagicMock()
    monkeypatch.setitem(sys.modules, "cupy", fake.cupy)
    return fake


def test_torch_cupy_events_and_graphs_are_all_on_one_stream(cuda):
    device = CudaDevice("cuda:1")
    stream = cuda.Stream.return_value
    cuda.set_device.assert_called_with(1)
    cuda.set_stream.assert_called_with(stream)
    cuda.cupy.cuda.Stream.from_external.assert_called_once_with(stream)
    cuda.cupy.cuda.Stream.from_external.return_value.use.assert_called_once()
    device.event()
    cuda.Event.assert_called_with(enable_timing=True)
    cuda.Event.return_value.record.assert_called_with(stream)
    collecting = []
    assert device.capture(lambda: collecting.append(gc.isenabled())) is cuda.CUDAGraph.return_value.replay
    assert cuda.graph.call_args.kwargs["stream"] is stream
    assert collecting == [False] and gc.isenabled()
    assert device.capture(lambda: warnings.warn("The CUDA Graph is empty. This usually...", stacklevel=1)) is None


def test_without_cupy_there_is_a_device_but_no_gate(cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(NoGate, match="CuPy cannot be used"):
        CudaDevice("cuda:0").gate()


def test_memory_leaves_out_earlier_cases_and_the_flush_buffer(cuda):
    device = CudaDevice("cuda:0")
    device.name = "cpu"  # where the buffer can be made
    cuda.memory_allocated.side_effect = [100, 1100, 1100 + 8192]
    device.begin_case()
    device.flush_l2()
    device.flush_l2()
    assert device._flusher.nbytes == 2 * PROPERTIES.L2_cache_size
    cuda.max_memory_allocated.return_value = 1100 + 8192
    cuda.cupy.get_default_memory_pool().total_bytes.return_value = 512
    assert device.peak_memory_bytes() == 1000 + 512


def test_the_gates_flag_reaches_the_ticket_only_on_leaving_also_by_an_exception(monkeypatch):
    kernel, flag = MagicMock(), torch.zeros(1, dtype=torch.int64)
    monkeypatch.setattr(gate, "load_kernel", lambda source: kernel)
    monkeypatch.setattr(torch, "zeros", lambda *_, pin_memory, **__: flag if pin_memory else None)
    spin = gate.SpinGate(90, "shared")
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt), spin.closed():
            address, ticket, timeout_ns = kernel.call_args.args[2]
            assert flag.item() < ticket
            raise KeyboardInterrupt
        assert flag.item() == ticket
    assert (address, timeout_ns, kernel.call_args.kwargs) == (flag.data_ptr(), 10**9, {"stream": "shared"})


def test_sensors_are_found_by_bus_address_and_give_what_the_gpu_tells(monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "GetHandleByUUID": unsupported,
        "GetHandleByPciBusId": {"00000000:1b:00.0": "handle"}.get,
        "GetMaxClockInfo": lambda *_: 1980,
        "GetClockInfo": lambda _, clock: {pynvml.NVML_CLOCK_SM: 1200, pynvml.NVML_CLOCK_MEM: 2619}[clock],
        "GetCurrentClocksEventReasons": unsupported,
        "GetCurrentClocksThrottleReasons": lambda _: pynvml.nvmlClocksEventReasonSwPowerCap,
        "GetPowerUsage": lambda _: 350_500,
        "GetTemperature": unsupported,
        "GetComputeRunningProcesses": unsupported,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvmlDevice{name}", answer)
    sensors = nvml.open_sensors(PROPERTIES)
    assert sensors.read() == Reading(1200, 2619, 350.5, None, 1980, 0x4)
    assert sensors.other_processes() == 0
