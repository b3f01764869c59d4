"""What a call frees stays with the worker, whatever was freed before it."""

import json

import pytest

TEMPORARIES = """
    import ctypes, json, pathlib
    import psutil

    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p

    def given_back_mib(count, mib):
        blocks = [ctypes.c_void_p(libc.malloc(mib * 2**20)) for _ in range(count)]
        for block in blocks:
            ctypes.memset(block, 1, mib * 2**20)
        resident = psutil.Process().memory_info().rss
        for block in blocks:
            libc.free(block)
        return round((resident - psutil.Process().memory_info().rss) / 2**20)

    def setup():
        sizes = [given_back_mib(count, mib) for count, mib in [(3, 2), (3, 2), (3, 10), (3, 10), (1, 30)]]
        pathlib.Path(__file__).with_suffix(".json").write_text(json.dumps(sizes))
        return lambda: None
"""


@pytest.mark.parametrize("env", ["{}", "{MALLOC_TRIM_THRESHOLD_: '0'}"])
def test_temporaries_are_not_faulted_in_again_unless_the_user_tunes_malloc(kernrig, env):
    code = kernrig.write("temporaries.py", TEMPORARIES)
    kernrig.quick(kernrig.write("b.yaml", f"{{kind: python, setup: 'temporaries.py:setup', env: {env}}}"))
    given_back_mib = json.loads(code.with_suffix(".json").read_text())
    assert [size > 1 for size in given_back_mib] == [env != "{}"] * 5
