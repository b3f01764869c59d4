"""The table of warnings: each code with its wording, and with what follows from it for the case's figures.

The part that a code stands in sets its consequence. The tables of docs/warnings.md are made from this file.
"""

import enum
from typing import NamedTuple


class Consequence(enum.Enum):
    """What follows from a warning, unless the benchmark's `accept` names it."""

    NO_TIME = enum.auto()  # the time is not that of the work, so the case is an error
    NO_CREDIT = enum.auto()  # the time stands, but earns no speed-up, win, `faster` or met requirement
    CAVEAT = enum.auto()  # the figure stands, and the warning goes wherever it goes
    REMARK = enum.auto()  # it has no bearing on the figure


class Wording(NamedTuple):
    """A warning in words: briefly for any case, and in full for the case that has it."""

    summary: str  # stands in for the code, so it must read well alone
    cure: str  # the usual one; empty if there is nothing to mend, or only the case can tell
    text: str  # says what was seen, and then what to do


STAY_ON_STREAM = "Launch on torch's or CuPy's current stream, or set measure.timer=cupti or host"

_NO_TIME = {
    "remembers": Wording(
        "the code remembers its answer",
        "Turn its cache off",
        "a call takes {new} on new values and {same} on those of the call before, so the code seems to remember its "
        "answer, and the time is not that of the work. Turn its cache off",
    ),
    "returns_work": Wording(
        "the returned code never runs",
        "Use `setup`",
        "the call returns {what}, which is not run, so the time may be of none of the work. If that is what should be "
        "timed, use `setup` in place of `call`, or run it in the call",
    ),
    "busy_thread": Wording(
        "a thread outlasts the call",
        "Wait for it",
        "the call leaves the thread {thread} at work for longer than kernrig can wait. Wait for it in the call, or "
        "return its future",
    ),
    "other_stream": Wording(
        "the timer missed another stream",
        "Use the current stream",
        "the events read {time}, but the GPU was busy for {more} more: work on another stream is missing from the "
        "time. " + STAY_ON_STREAM,
    ),
    "empty_events": Wording(
        "nothing ran between the events",
        "Use the current stream",
        "the time is that of two events with nothing between them: the code launches nothing, or works on another "
        "stream. " + STAY_ON_STREAM,
    ),
    "lost_records": Wording(
        "CUPTI lost records",
        "Set `measure.timer=event`",
        "CUPTI lost records of the code's work, {why}. Set measure.timer=event",
    ),
    "inputs_drift": Wording(
        "the calls change their inputs",
        "Set `reset`",
        "the calls change {names}, so the time may be of other data than the first call had. Set reset: [{reset}], "
        "with a batch of 1",
    ),
    "spent_iterator": Wording(
        "an iterator ran out",
        "Use a list",
        "the iterator {names} ran out, so the later calls had none of its work to do. Make it in the call, or use a "
        "list or itertools.cycle",
    ),
    "needs_reset": Wording(
        "leftover values spoil later calls",
        "Set `reset`",
        "the answer is wrong when a call starts from what the one before left in {names}, as the timed calls do. "
        "Unless that is a fault, set reset: [{names}], with a batch of 1",
    ),
    "variable_changed": Wording(
        "the calls change a CUDA variable",
        "Set `reset`",
        "the code changes the variable {name}, so later calls may do other work than the first. To restore it before "
        "each, name it under `reset`, with a batch of 1",
    ),
    "recompiled": Wording(
        "the time includes compiling",
        "Read `TORCH_LOGS=recompiles`",
        "torch.compile compiled again in each of two sets of samples ({count} in the second). Find out why with "
        "env.TORCH_LOGS=recompiles",
    ),
    "shadowed": Wording(
        "another package hid yours",
        "Rename yours",
        "{path} was not used, because {name} had been imported from {used}. Rename it, or put its folder in "
        "env.PYTHONPATH",
    ),
}

_NO_CREDIT = {
    "not_checked": Wording(
        "the answer could not be checked",
        "Check a smaller case",
        "not checked, {why}. Check a smaller case of the same code",
    ),
    "checked_in_part": Wording(
        "the check is incomplete",
        "Check a smaller case",
        "not checked: {probes} could not be tried, {why}. Check a smaller case of the same code, or give it more time "
        "or memory",
    ),
    "loose_check": Wording(
        "a wrong answer could pass", "Tighten the tolerance", "not checked, since a wrong answer could pass too: {why}"
    ),
    "other_random_numbers": Wording(
        "compiled code draws other random numbers",
        "Set `train: false`",
        "not checked: the code is right when it runs eagerly, but compiled it draws other random numbers than the "
        "reference. Set train: false, or torch._inductor.config.fallback_random = True in your file",
    ),
    "cannot_fail": Wording(
        "the check could not fail",
        "Use other inputs",
        "not checked, since the check could not fail: {why}. Use other inputs, or expect more",
    ),
    "follows_no_input": Wording(
        "the answer follows no input",
        "Move work out of `setup`",
        "not checked: the answer follows none of the inputs once `setup` is over, so the work may be done there and "
        "not in the timed call. Let the timed function read an input",
    ),
    "relies_on_reset": Wording(
        "the answer needs restored inputs",
        "Set `reset`",
        "not checked: the answer is wrong when a call starts from what the one before left in {names}. That was "
        "restored before each call, outside the time. Unless it is a fault, set reset: [{names}]",
    ),
    "fp8_tolerance": Wording(
        "FP8's tolerance could hide a fault",
        "Set `check.rtol`",
        "not checked: the answer is within the error of an FP8 accumulator, but so could a fault be, and the code "
        "could not be tried on sparse values with sums as large. Let it read random FP8 inputs in each call, well "
        "within FP8's range, or set check.rtol",
    ),
    "changes_input": Wording(
        "an input changes unexpectedly",
        "Set `check.ignore`",
        "not checked: the code changes {name}, which the check does not expect. If that is meant, as for scratch "
        "space, set check.ignore: [{name}]",
    ),
    "unchecked_output": Wording(
        "an output is unchecked",
        "Extend `check.expect`",
        "not checked: nothing is compared with the output {name}. Expect a value for it, or set check.ignore: [{name}]",
    ),
    "opaque_result": Wording(
        "a result cannot be compared",
        "Return its values",
        "not checked: {name} is a {type}, which has no tensors, numbers or `==` to compare. Return its values "
        "instead, or set check.ignore: [{name}]",
    ),
    "ignores_weights": Wording(
        "the answer ignores some weights",
        "Give them random values",
        "not checked: the answer does not follow {names}, whose first values of 0 or 1 cannot show a fault. If they "
        "are folded into other weights, give them random values in both constructors",
    ),
    "lacks_weights": Wording(
        "the code lacks some weights",
        "Give them random values",
        "not checked: the reference's {names} are all 0 or 1, and the code has no such weights, so leaving that step "
        "out would pass. Give them random values in both constructors",
    ),
    "unchecked_gradient": Wording(
        "a gradient is unchecked",
        "Use a reference",
        "not checked: nothing gives the gradients {names}. Use a reference with the same weights, or set "
        "check.ignore: [{first}]",
    ),
    "lacks_gradient": Wording(
        "the code lacks some gradients",
        "Make those weights parameters",
        "not checked: the reference works out gradients for {names}, and the code has no such parameters, so its "
        "backward pass may do less. Make them parameters, or set check.ignore: [module]",
    ),
    "returns_view": Wording(
        "the result is only a view",
        "Return a new tensor",
        "not checked: the result is a view of {names}, where the right answer is a new tensor, so the time may be of "
        "none of the work. If a view will do, let the right answer be one too",
    ),
    "unchecked_state": Wording(
        "the state cannot be compared",
        "Set `check.ignore`",
        "not checked: the reference changes {names}, which cannot be compared, since {why}, or set check.ignore: "
        "[{first}]",
    ),
    "state_unwatched": Wording(
        "the state may change unseen",
        "Measure a smaller case",
        "the calls may change their state unseen, and so be timed on other data than the first had: {why}. Measure a "
        "smaller case, or set accept: [state_unwatched]",
    ),
    "interpreter": Wording(
        "the kernel was interpreted",
        "Unset `TRITON_INTERPRET`",
        "this is the time of Triton's interpreter, which says nothing of a GPU. Unset TRITON_INTERPRET",
    ),
}

_CAVEAT = {
    "high_noise": Wording(
        "the noise is over 25%",
        "Stop other work",
        "high noise: the middle half of the samples spans over {share:.0%} of the median. Stop other work, or use "
        "rounds=5 and compare with `kernrig ab`",
    ),
    "drift_slower": Wording(
        "the calls got slower",
        "Look for heat or load",
        "drift: the calls got slower while they were sampled. Look for heat, other work, or inputs that change "
        "(`reset`)",
    ),
    "drift_faster": Wording(
        "the calls got faster",
        "Raise `measure.warmup`",
        "drift: the calls got faster while they were sampled. Raise measure.warmup",
    ),
    "coarse_clock": Wording(
        "the clock is too coarse",
        "Raise `measure.batch`",
        "coarse clock: it ticks every {tick} a call and the samples are too alike or too few, so the time may be off "
        "by a tick. Set measure.batch=100, or measure.timer=cupti on a GPU",
    ),
    "late_rank": Wording(
        "a rank is steadily late",
        "Inspect its host",
        "rank {rank} is steadily late, by {lateness} a call. Look at its host's load, its device's clocks and its link",
    ),
    "late_ranks": Wording(
        "some rank may be late",
        "Try `op=barrier`",
        "ranks {ranks} do not wait while the others do, so one of them may be steadily late. Try op=barrier",
    ),
    "crowded_cores": Wording(
        "the worker waited for a core",
        "Stop other work",
        "waiting for a free core may be part of the time. Stop other work",
    ),
    "crowded_threads": Wording(
        "threads waited for cores",
        "Lower `threads`",
        "its threads waited for a free core, which can make a call many times as long. Stop other work, or lower "
        "`threads`",
    ),
    "throttled": Wording(
        "the GPU was throttled",
        "Lock a lower clock",
        "the GPU was throttled ({causes}) in {count} of {samples} samples, which are kept. Let it cool, or lock a "
        "clock that it can hold with `nvidia-smi -lgc`",
    ),
    "shared_gpu": Wording(
        "another process used the GPU",
        "Choose another `device`",
        "{who} on this GPU and may have slowed it. See nvidia-smi, or pick a free GPU with device=",
    ),
    "far_memory": Wording(
        "host memory is on another NUMA node",
        "Allow the GPU's cores",
        "the worker may use neither the cores nor the memory of its GPU's NUMA node, {node}, which slows copies from "
        "the host. Give the job cores on that node",
    ),
    "above_peak": Wording(
        "the bandwidth exceeds the peak",
        "Check `work.bytes`",
        "the bandwidth is above the device's peak. Check `work.bytes`, and use measure.cache=cold if the data may "
        "have stayed in the cache",
    ),
    "above_peak_flops": Wording(
        "the FLOP rate exceeds the peak",
        "Check `work.flops`",
        "the rate is above the peak of {peak} TFLOP/s. Check `work.flops`, and set `work.dtype` if the code computes "
        "in another format, such as 'tf32'",
    ),
    "timed_by_host": Wording(
        "the host's clock replaced events",
        "Use the current stream",
        "the code works on another stream or on the host, which events would miss, so the host's clock was used and "
        "the time includes the launch. " + STAY_ON_STREAM,
    ),
    "no_gate": Wording(
        "the time includes the launch",
        "Set `measure.timer=cupti`",
        "no launch gate, so the host's launch cost is in {which}: {why}",
    ),
    "launch_bound": Wording(
        "Python may limit the rate",
        "Set `measure.timer=graph`",
        "the calls took as long on the host as on the GPU, so this may be the rate at which Python issues them. "
        "Unless they wait for the GPU, measure.timer=graph leaves the host out",
    ),
    "not_carried": Wording(
        "a variable differs in the worker",
        "Set it in `setup`",
        "{name} is {callers} in the caller, but {ours} in the worker. If that bears on the code, set it in a `setup`",
    ),
    "waited_for_thread": Wording(
        "the time includes waiting for a thread",
        "Return its future",
        "the call leaves work to the thread {thread}, so the time includes a wait for that, which adds about 0.1 ms. "
        "Wait for it in the call, or return its future",
    ),
    "ran_eagerly": Wording(
        "some code was not compiled",
        "Read `TORCH_LOGS=graph_breaks`",
        "the code ran eagerly, or part of it, since {why}. Find out why with env.TORCH_LOGS=graph_breaks,recompiles",
    ),
    "doubtful_baseline": Wording(
        "the baseline's time is doubtful",
        "See its warnings",
        "the speed-up is over a time that warns of {codes}. See the warnings of the first variant",
    ),
}

_REMARK = {
    "no_speedup": Wording("the baseline is not comparable", "", "no speed-up, since {why}"),
    "checked_through": Wording(
        "an output is checked only indirectly",
        "",
        "{name} is checked only through {keys}, so a fault that does not show there would pass",
    ),
    "no_metric": Wording(
        "your metric has no value", "Mend its expression", "the metric {name} has no value: {why}. Mend its expression"
    ),
    "rounded_size": Wording(
        "the size was rounded down",
        "",
        "the size was rounded down to {size:,} bytes, which is what was measured. Use a size that divides into whole "
        "elements, and into 16 bytes a rank where each has a chunk",
    ),
    "unaligned_size": Wording(
        "the size is unaligned",
        "Use multiples of 16",
        "{size:,} bytes are no multiple of 16, which can make a collective much slower. Use one that is",
    ),
    "no_nvml": Wording(
        "throttling would go unseen",
        "Check `nvidia-smi`",
        "NVML does not answer, so throttling would go unseen. Check that nvidia-smi works",
    ),
    "timer_needs_gpu": Wording(
        "the chosen timer needs a GPU",
        "Set `measure.timer=auto`",
        "the {timer} timer needs a GPU, so the host's clock was used. Leave measure.timer on auto",
    ),
    "timer_fallback": Wording(
        "events replaced the chosen timer",
        "Set `measure.timer=event`",
        "timed with events, not {timer}: {why}. Set measure.timer=event to accept that",
    ),
    "uneven_calls": Wording(
        "the calls differ in cost",
        "",
        "the calls do not all cost the same: {seen}. So the time is the mean cost of a call in each run of {calls}",
    ),
    "inputs_restored": Wording(
        "changed inputs were restored",
        "Set `reset`",
        "the calls change {names}, and that changes their time, so it was restored before each. Set reset: [{reset}] "
        "to say so",
    ),
    "variable_restored": Wording(
        "a changed variable was restored",
        "Set `reset`",
        "the code changes the variable {name}, so it was restored before each call. Name it under `reset` to say so",
    ),
    "state_restored": Wording(
        "changed state was restored", "", "the calls change {names}, and {why}, so it was restored before each"
    ),
    "unfilled_constant": Wording(
        "nothing fills a CUDA constant",
        "Set `globals`",
        "nothing fills the __constant__ variable {name}, so it holds zeros. Give it a value under `globals`",
    ),
    "script_left_out": Wording(
        "some of the script was skipped", "", "the kernel was loaded without these lines of {name}: {lines}{error}"
    ),
    "unused_macro": Wording(
        "a macro is unused", "Check `defines`", "the macro {name} is nowhere in the source or its headers"
    ),
    "may_sync_grid": Wording(
        "the kernel may synchronise its grid",
        "Set `launch.cooperative`",
        "the kernel fails if it comes to its grid.sync(), unless `launch` has `cooperative: true`",
    ),
    "no_dynamic_shared": Wording(
        "dynamic shared memory is missing",
        "Set `launch.shared`",
        "the kernel uses an `extern __shared__` array, but launch.shared gives it no bytes",
    ),
    "spills": Wording(
        "the kernel spills registers",
        "Keep fewer values alive",
        "the kernel {name} uses {registers} registers, and has {spilled:,} bytes of spill stores into its {local:,} "
        "bytes of local memory. Keep fewer values alive, allow it more registers, or let its calls be inlined",
    ),
    "cannot_launch": Wording(
        "no block fits on an SM",
        "Shrink the block",
        "not even one block of the kernel {name} fits on an SM of sm_{capability}, for its {limits}",
    ),
    "local_memory": Wording(
        "the kernel uses local memory",
        "Use constant indices",
        "the kernel {name} has {size} bytes of local memory that are not spills, but an array that is indexed at run "
        "time, or a call's stack as with printf or sinf. Constant indices keep an array in registers",
    ),
    "no_sass": Wording(
        "the SASS was not kept",
        "Install `kernrig[sass]`",
        "the SASS was not kept, and no instructions were counted: {why}. Install one with: pip install 'kernrig[sass]'",
    ),
    "fill_misfit": Wording(
        "a dtype cannot hold its fill",
        "Change either",
        "{name} is {dtype}, which cannot hold {number}, so it gets other values. Change its fill or dtype",
    ),
    "cast_clamped": Wording(
        "casting clamped some values",
        "",
        "{name} has values beyond the range of {dtype}, so it gets the nearest that are not 0 or infinite. To choose "
        "its dtype yourself, take `dtype` as a parameter",
    ),
    "not_cast": Wording(
        "some tensors were not cast",
        "Register them as buffers",
        "{names} stayed out of {dtype}, as plain attributes do in Module.to, and may widen what is computed from "
        "them. Unless that is meant, register them as buffers",
    ),
    "unused_dtype": Wording(
        "the dtype axis has no effect",
        "Pass `dtype`",
        "the dtype axis has no effect: no tensor is {dtype}, and the code is not told. Pass `dtype` in `args` or "
        "`init`, or name a module under `module`, which converts it",
    ),
    "graph_cache_off": Wording(
        "Inductor's graph cache stayed off",
        "",
        "the code turns {name} on, but it stays off, since it would miss an edit to a custom op. To use it, set "
        "env.{variable}=1",
    ),
    "cached_graph": Wording(
        "a cached graph may be stale",
        "Unset `TORCHINDUCTOR_FX_GRAPH_CACHE`",
        "a graph came from Inductor's cache, as the environment allows. An edit to a custom op in a compiled library "
        "or an installed package is not seen there. Unset TORCHINDUCTOR_FX_GRAPH_CACHE after one",
    ),
    "no_counters": Wording("no counters were read", "", "no counters: {why}"),
    "unknown_counter": Wording(
        "a counter is unknown",
        "Check its suffix",
        "{chip} has no counter {name}. A raw name needs its suffix, such as .sum or .pct; `ncu --query-metrics-mode "
        "all --chip {lower_chip}` lists them",
    ),
    "empty_counter": Wording(
        "a counter has no value",
        "Leave it out",
        "counter {name} has no value, as when the code does nothing that it counts. Leave it out",
    ),
    "diluted_counter": Wording(
        "a counter would include idle time",
        "Use `profile=ncu`",
        "counter {name} is left out, since it would include the time in which the GPU waited for the host. Read it "
        "with profile=ncu",
    ),
    "no_breakdown": Wording("there is no breakdown", "", "no breakdown, since {why}. The timing stands"),
    "ops_in_functions": Wording(
        "the breakdown lacks ops",
        "Explain a smaller case",
        "a call makes too many Python calls for torch.profiler, so the breakdown has each op's time in the function "
        "that calls it. Explain a smaller case to see the ops",
    ),
    "counters_lost": Wording(
        "the counters were lost",
        "Use `profile=ncu`",
        "the counters were lost ({why}). The timing stands; try them under ncu",
    ),
    "unread_report": Wording(
        "Nsight's report gave no figures", "", "the report is kept, but gave no metrics or findings: {why}"
    ),
    "uneven_launches": Wording(
        "the profiled launches differ",
        "Pass ncu `--launch-skip`",
        "the kernel's launches take from {shortest} to {longest}, and Nsight's figures are of the median one. To see "
        "another, choose it with ncu's --launch-skip and --launch-count",
    ),
    "counters_left_out": Wording(
        "the counters were left out",
        "Drop `counters`",
        "the counters were left out: {why}. Drop `counters` for this benchmark",
    ),
}

_PARTS = {
    Consequence.NO_TIME: _NO_TIME,
    Consequence.NO_CREDIT: _NO_CREDIT,
    Consequence.CAVEAT: _CAVEAT,
    Consequence.REMARK: _REMARK,
}
WORDINGS = {code: wording for part in _PARTS.values() for code, wording in part.items()}
WARNINGS = {code: wording.text for code, wording in WORDINGS.items()}
_CONSEQUENCES = {code: consequence for consequence, part in _PARTS.items() for code in part}


def base_code(code: str) -> str:
    """A stored code without what it is about, which is its key in WARNINGS: late_rank for late_rank:3."""
    return code.partition(":")[0]


def consequence_of(code: str) -> Consequence:
    """What follows from a stored code. One that is not in the table, such as a plugin's own, is a caveat."""
    return _CONSEQUENCES.get(base_code(code), Consequence.CAVEAT)


def summary_of(code: str) -> str:
    """A few words to show in place of a stored code. One that is not in the table has only itself."""
    wording = WORDINGS.get(base_code(code))
    return wording.summary if wording else code
