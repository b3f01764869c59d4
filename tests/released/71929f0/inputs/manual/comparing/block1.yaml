fail_on: [skipped]
bench:
  link:
    kind: collective
    op: all_reduce
    size: 1MiB..256MiB:x16
    require:
      - {where: size >= 64MiB and device_type == 'cuda', that: busbw_gb_s >= 200}
