"""Logs in the layouts of nccl-tests, made from times that the tests know."""

import json

SIZES = [1024, 32768, 1048576, 33554432]
SPLIT = ("all_gather", "reduce_scatter", "alltoall", "gather", "scatter")


def out_of_place_us(size):
    return round(20 + size / 50_000, 2)


def in_place_us(size):
    return round(25 + size / 40_000, 2)


def rounded(op, asked, ranks):
    """The size and the count of floats that nccl-tests prints."""
    if op not in SPLIT:
        return asked, asked // 4
    count = asked // 4 // ranks // 4 * 4
    return count * 4 * ranks, count


def rates(op, size, ranks, time_us):
    factor = 2 * (ranks - 1) / ranks if op == "all_reduce" else (ranks - 1) / ranks if op in SPLIT else 1
    return size / time_us / 1e3, size / time_us / 1e3 * factor


def _figures(op, size, ranks, time_us, check, extra):
    algbw, busbw = rates(op, size, ranks, time_us)
    return f"  {time_us:7.2f}  {algbw:6.2f}  {busbw:6.2f}  {check:>6}{extra}"


def text_log(op="all_reduce", ranks=4, old=False, named=True, redop=None, root=None, per_iteration=False, wrong=None):
    """`wrong` maps a size to what its check column says."""
    redop = redop or ("sum" if "reduce" in op or op == "sendrecv" else "none")
    root = root if root is not None else 0 if op in ("broadcast", "reduce", "gather", "scatter") else -1
    leading = {"redop": redop, "root": root}
    if old:
        leading = {name: value for name, value in leading.items() if value not in ("none", -1)}
    group = f"time   algbw   busbw {'error' if old else '#wrong'}" + " i_min i_max i_p99 i_cv%" * per_iteration
    lines = [
        *([f"# Collective test starting: {op}_perf"] if named and not old else []),
        "# nThread 1 nGpus 1 minBytes 1024 maxBytes 33554432 step: 32(factor) warmup iters: 5 iters: 20 validation: 1",
        "#",
        "# Using devices",
        *(
            f"#  Rank {n:2} {'' if old else 'Group  0 '}Pid {900 + n:6} on   7box device {n:2} [0x0{n % 9}] NVIDIA H100"
            for n in range(ranks)
        ),
        "#",
        "#                                   out-of-place                       in-place",
        f"#       size         count      type   {'   '.join(leading)}     {group}     {group}",
        "#        (B)    (elements)               (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)",
    ]
    for asked in SIZES:
        size, count = rounded(op, asked, ranks)
        check = (wrong or {}).get(asked, "2e-07" if old and "reduce" in op else "0e+00" if old else "0")
        extra = "   11.00   99.00   98.00    4.20" * per_iteration
        lines.append(
            f"{size:12}  {count:12}     float"
            + "".join(f"  {value:>6}" for value in leading.values())
            + "".join(_figures(op, size, ranks, time(size), check, extra) for time in (out_of_place_us, in_place_us))
        )
    lines += [f"# Out of bounds values : {'2 FAILED' if wrong else '0 OK'}", "# Avg bus bandwidth    : 21.5", "#"]
    return "\n".join(lines) + "\n"


def json_log(op="all_reduce", processes=2, gpus=2, **changes):
    ranks = processes * gpus

    def timing(size, time_us):
        algbw, busbw = rates(op, size, ranks, time_us)
        return {"time": time_us, "alg_bw": round(algbw, 6), "bus_bw": round(busbw, 6), "nwrong": 0.0}

    results = [
        {
            "size": size,
            "count": count,
            "type": "float",
            "redop": "sum" if "reduce" in op else "none",
            "root": "    -1",
            "out_of_place": timing(size, out_of_place_us(size)),
            "in_place": timing(size, in_place_us(size)),
        }
        for size, count in (rounded(op, asked, ranks) for asked in SIZES)
    ]
    devices = [
        {"rank": n, "group": 0, "hostname": f"box{n}", "device": 0, "device_info": "NVIDIA H100"}
        for n in range(processes)
    ]
    document = {
        "version": 3,
        "args": [f"./build/{op}_perf", "-b", "1K"],
        "env": ["NCCL_ALGO=Ring", "HOME=/home/someone", "HF_TOKEN=hf_abcdefgh", "NCCL_API_KEY=key-abcdefgh"],
        "nccl_version": 22803,
        "config": {"nthreads": 1, "ngpus": gpus, "minimum_bytes": 1024, "step_factor": 32, "devices": devices},
        "results": results,
        "out_of_bounds": {"count": 0, "okay": "true"},
        "errors": [],
    }
    return json.dumps(document | changes, indent=1)
