# The pytest-benchmark tests and the asv suite of a project, as they are.
bench:
  tests: {kind: pytest, source: existing/test_sorting.py}
  suite: {kind: asv, source: existing/asv_sorting.py}
