# A gate: a case that is too slow is `missed`, and one that is skipped fails the run too.
fail_on: [skipped]
bench:
  link:
    kind: collective
    op: all_reduce
    device: cpu
    size: [1KiB, 1MiB]
    require:
      - {that: time_us < 5e6}
      - {where: size >= 1MiB, that: busbw_gb_s >= 0.0001}
