defaults:
  - card: small
x-size: 2
x-measure: &measure {budget: 2s}
env: {NCCL_ALGO: Ring, NCCL_PROTO: LL}
tags: {team: a, job: "${hydra:job.num}"}
bench:
  wait:
    kind: python
    call: time.sleep
    axes: {n: "${x-size}", peak: "${card.peak}"}
    args: [n * peak]
    measure: {<<: *measure, warmup: 3}
