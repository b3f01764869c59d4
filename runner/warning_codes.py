"""The table of warnings: each code with its text, and with what follows from it for the case's figures.

A text says what was seen, and then what to do. The part that a code stands in sets its consequence.
"""

import enum


class Consequence(enum.Enum):
    """What follows from a warning, unless the benchmark's `accept` names it."""

    NO_TIME = enum.auto()  # the time is not that of the work, so the case is an error
    NO_CREDIT = enum.auto()  # the time stands, but earns no speed-up, win, `faster` or met requirement
    CAVEAT = enum.auto()  # the figure stands, and the warning goes wherever it goes
    REMARK = enum.auto()  # it has no bearing on the figure


STAY_ON_STREAM = "Launch on torch's or CuPy's current stream, or set measure.timer=cupti or host"

_NO_TIME = {
    "remembers": "a call takes {new} on new values and {same} on those of the call before, "
    "so the code seems to remember its answer, and the time is not that of the work. Turn its cache off",
    "returns_work": "the call returns {what}, which is not run, so the time may be of none of the work. "
    "If that is what should be timed, use `setup` in place of `call`, or run it in the call",
    "busy_thread": "the call leaves the thread {thread} at work for longer than kernrig can wait. "
    "Wait for it in the call, or return its future",
    "other_stream": "the events read {time}, but the GPU was busy for {more} more: "
    "work on another stream is missing from the time. " + STAY_ON_STREAM,
    "empty_events": "the time is that of two events with nothing between them: the code launches nothing, "
    "or works on another stream. " + STAY_ON_STREAM,
    "lost_records": "CUPTI lost records of the code's work, {why}. Set measure.timer=event",
    "inputs_drift": "the calls change {names}, so the time may be of other data than the first call had. "
    "Set reset: [{reset}], with a batch of 1",
    "spent_iterator": "the iterator {names} ran out, so the later calls had none of its work to do. "
    "Make it in the call, or use a list or itertools.cycle",
    "needs_reset": "the answer is wrong when a call starts from what the one before left in {names}, as the timed "
    "calls do. Unless that is a fault, set reset: [{names}], with a batch of 1",
    "variable_changed": "the code changes the variable {name}, so later calls may do other work than the first. "
    "To restore it before each, name it under `reset`, with a batch of 1",
    "recompiled": "torch.compile compiled again in each of two sets of samples ({count} in the second). "
    "Find out why with env.TORCH_LOGS=recompiles",
    "shadowed": "{path} was not used, because {name} had been imported from {used}. "
    "Rename it, or put its folder in env.PYTHONPATH",
}

_NO_CREDIT = {
    "not_checked": "not checked, {why}. Check a smaller case of the same code",
    "checked_in_part": "not checked: {probes} could not be tried, {why}. "
    "Check a smaller case of the same code, or give it more time or memory",
    "loose_check": "not checked, since a wrong answer could pass too: {why}",
    "other_random_numbers": "not checked: the code is right when it runs eagerly, but compiled it draws other random "
    "numbers than the reference. Set train: false, or torch._inductor.config.fallback_random = True in your file",
    "cannot_fail": "not checked, since the check could not fail: {why}. Use other inputs, or expect more",
    "follows_no_input": "not checked: the answer follows none of the inputs once `setup` is over, so the work may be "
    "done there and not in the timed call. Let the function that it returns read an input",
    "relies_on_reset": "not checked: the answer is wrong when a call starts from what the one before left in {names}. "
    "That was restored before each call, outside the time. Unless it is a fault, set reset: [{names}]",
    "fp8_tolerance": "not checked: the answer is within the error of an FP8 accumulator, but so could a fault be, and "
    "the code could not be tried on sparse values with sums as large. Let it read random FP8 inputs in each call, "
    "well within FP8's range, or set check.rtol",
    "changes_input": "not checked: the code changes {name}, which the check does not expect. "
    "If that is meant, as for scratch space, set check.ignore: [{name}]",
    "unchecked_output": "not checked: nothing is compared with the output {name}. "
    "Expect a value for it, or set check.ignore: [{name}]",
    "opaque_result": "not checked: {name} is a {type}, which has no tensors, numbers or `==` to compare. "
    "Return its values instead, or set check.ignore: [{name}]",
    "ignores_weights": "not checked: the answer does not follow {names}, whose first values of 0 or 1 cannot show a "
    "fault. If they are folded into other weights, give them random values in both constructors",
    "lacks_weights": "not checked: the reference's {names} are all 0 or 1, and the code has no such weights, "
    "so leaving that step out would pass. Give them random values in both constructors",
    "unchecked_gradient": "not checked: nothing gives the gradients {names}. "
    "Use a reference with the same weights, or set check.ignore: [{first}]",
    "lacks_gradient": "not checked: the reference works out gradients for {names}, and the code has no such "
    "parameters, so its backward pass may do less. Make them parameters, or set check.ignore: [module]",
    "returns_view": "not checked: the result is a view of {names}, where the right answer is a new tensor, so the time "
    "may be of none of the work. If a view will do, let the right answer be one too",
    "unchecked_state": "not checked: the reference changes {names}, which cannot be compared, since {why}, "
    "or set check.ignore: [{first}]",
    "state_unwatched": "the calls may change their state unseen, and so be timed on other data than the first had: "
    "{why}. Measure a smaller case, or set accept: [state_unwatched]",
    "interpreter": "this is the time of Triton's interpreter, which says nothing of a GPU. Unset TRITON_INTERPRET",
}

_CAVEAT = {
    "high_noise": "high noise: the middle half of the samples spans over {share:.0%} of the median. "
    "Stop other work, or use rounds=5 and compare with `kernrig ab`",
    "drift_slower": "drift: the calls got slower while they were sampled. "
    "Look for heat, other work, or inputs that change (`reset`)",
    "drift_faster": "drift: the calls got faster while they were sampled. Raise measure.warmup",
    "coarse_clock": "coarse clock: it ticks every {tick} a call and the samples are too alike or too few, "
    "so the time may be off by a tick. Set measure.batch=100, or measure.timer=cupti on a GPU",
    "late_rank": "rank {rank} is steadily late, by {lateness} a call. "
    "Look at its host's load, its device's clocks and its link",
    "late_ranks": "ranks {ranks} do not wait while the others do, so one of them may be steadily late. Try op=barrier",
    "crowded_cores": "waiting for a free core may be part of the time. Stop other work",
    "crowded_threads": "its threads waited for a free core, which can make a call many times as long. "
    "Stop other work, or lower `threads`",
    "throttled": "the GPU was throttled ({causes}) in {count} of {samples} samples, which are kept. "
    "Let it cool, or lock a clock that it can hold with `nvidia-smi -lgc`",
    "shared_gpu": "{who} on this GPU and may have slowed it. See nvidia-smi, or pick a free GPU with device=",
    "far_memory": "the worker may use neither the cores nor the memory of its GPU's NUMA node, {node}, which slows "
    "copies from the host. Give the job cores on that node",
    "above_peak": "the bandwidth is above the device's peak. Check `work.bytes`, and use measure.cache=cold "
    "if the data may have stayed in the cache",
    "above_peak_flops": "the rate is above the peak of {peak} TFLOP/s. Check `work.flops`, and set `work.dtype` "
    "if the code computes in another format, such as 'tf32'",
    "timed_by_host": "the code works on another stream or on the host, which events would miss, so the host's clock "
    "was used and the time includes the launch. " + STAY_ON_STREAM,
    "no_gate": "no launch gate, so the host's launch cost is in {which}: {why}",
    "launch_bound": "the calls took as long on the host as on the GPU, so this may be the rate at which Python issues "
    "them. Unless they wait for the GPU, measure.timer=graph leaves the host out",
    "not_carried": "{name} is {callers} in the caller, but {ours} in the worker. If that bears on the code, "
    "set it in a `setup`",
    "waited_for_thread": "the call leaves work to the thread {thread}, so the time includes a wait for that, which "
    "adds about 0.1 ms. Wait for it in the call, or return its future",
    "ran_eagerly": "the code ran eagerly, or part of it, since {why}. "
    "Find out why with env.TORCH_LOGS=graph_breaks,recompiles",
    "doubtful_baseline": "the speed-up is over a time that warns of {codes}. See the warnings of the first variant",
}

_REMARK = {
    "no_speedup": "no speed-up, since {why}",
    "no_metric": "the metric {name} has no value: {why}. Mend its expression",
    "rounded_size": "the size was rounded down to {size:,} bytes, which is what was measured. Use a size that divides "
    "into whole elements, and into 16 bytes a rank where each has a chunk",
    "unaligned_size": "{size:,} bytes are no multiple of 16, which can make a collective much slower. Use one that is",
    "no_nvml": "NVML does not answer, so throttling would go unseen. Check that nvidia-smi works",
    "timer_needs_gpu": "the {timer} timer needs a GPU, so the host's clock was used. Leave measure.timer on auto",
    "timer_fallback": "timed with events, not {timer}: {why}. Set measure.timer=event to accept that",
    "uneven_calls": "the calls do not all cost the same: {seen}. So the time is the mean cost of a call in each run "
    "of {calls}",
    "inputs_restored": "the calls change {names}, and that changes their time, so it was restored before each. "
    "Set reset: [{reset}] to say so",
    "variable_restored": "the code changes the variable {name}, so it was restored before each call. "
    "Name it under `reset` to say so",
    "state_restored": "the calls change {names}, and {why}, so it was restored before each",
    "unfilled_constant": "nothing fills the __constant__ variable {name}, so it holds zeros. "
    "Give it a value under `globals`",
    "script_left_out": "these lines of {name} were left out, since the kernel does not need them: {lines}{error}",
    "unused_macro": "the macro {name} is nowhere in the source or its headers",
    "may_sync_grid": "the kernel fails if it comes to its grid.sync(), unless `launch` has `cooperative: true`",
    "no_dynamic_shared": "the kernel uses an `extern __shared__` array, but launch.shared gives it no bytes",
    "spills": "the kernel {name} uses {registers} registers, and has {spilled:,} bytes of spill stores into its "
    "{local:,} bytes of local memory. Keep fewer values alive, allow it more registers, or let its calls be inlined",
    "cannot_launch": "not even one block of the kernel {name} fits on an SM of sm_{capability}, for its {limits}",
    "local_memory": "the kernel {name} has {size} bytes of local memory that are not spills, but an array that is "
    "indexed at run time, or a call's stack as with printf or sinf. Constant indices keep an array in registers",
    "no_sass": "the SASS was not kept, and no instructions were counted: {why}. "
    "Install one with: pip install 'kernrig[sass]'",
    "fill_misfit": "{name} is {dtype}, which cannot hold {number}, so it gets other values. Change its fill or dtype",
    "cast_clamped": "{name} has values beyond the range of {dtype}, so it gets the nearest that are not 0 or infinite. "
    "To choose its dtype yourself, take `dtype` as a parameter",
    "not_cast": "{names} stayed out of {dtype}, as plain attributes do in Module.to, and may widen what is computed "
    "from them. Unless that is meant, register them as buffers",
    "unused_dtype": "the dtype axis has no effect: no tensor is {dtype}, and the code is not told. "
    "Pass `dtype` in `args` or `init`, or name a module under `module`, which converts it",
    "graph_cache_off": "the code turns {name} on, but it stays off, since it would miss an edit to a custom op. "
    "To use it, set env.{variable}=1",
    "cached_graph": "a graph came from Inductor's cache, as the environment allows. An edit to a custom op in a "
    "compiled library or an installed package is not seen there. Unset TORCHINDUCTOR_FX_GRAPH_CACHE after one",
    "no_counters": "no counters: {why}",
    "unknown_counter": "{chip} has no counter {name}. A raw name needs its suffix, such as .sum or .pct; "
    "`ncu --query-metrics-mode all --chip {lower_chip}` lists them",
    "empty_counter": "counter {name} has no value, as when the code does nothing that it counts. Leave it out",
    "no_breakdown": "no breakdown, since {why}. The timing stands",
    "ops_in_functions": "a call makes too many Python calls for torch.profiler, so the breakdown has each op's time in "
    "the function that calls it. Explain a smaller case to see the ops",
    "counters_lost": "the counters were lost ({why}). The timing stands; try them under ncu",
    "unread_report": "the report is kept, but gave no metrics or findings: {why}",
    "uneven_launches": "the kernel's launches take from {shortest} to {longest}, and Nsight's figures are of the "
    "median one. To see another, choose it with ncu's --launch-skip and --launch-count",
    "counters_left_out": "the counters were left out: {why}. Drop `counters` for this benchmark",
}

_PARTS = {
    Consequence.NO_TIME: _NO_TIME,
    Consequence.NO_CREDIT: _NO_CREDIT,
    Consequence.CAVEAT: _CAVEAT,
    Consequence.REMARK: _REMARK,
}
WARNINGS = {code: text for texts in _PARTS.values() for code, text in texts.items()}
_CONSEQUENCES = {code: consequence for consequence, texts in _PARTS.items() for code in texts}


def base_code(code: str) -> str:
    """A stored code without what it is about, which is its key in WARNINGS: late_rank for late_rank:3."""
    return code.partition(":")[0]


def consequence_of(code: str) -> Consequence:
    """What follows from a stored code. One that is not in the table, such as a plugin's own, is a caveat."""
    return _CONSEQUENCES.get(base_code(code), Consequence.CAVEAT)
