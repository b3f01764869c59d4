# Your own function on several ranks, with the default process group ready.
kind: python
call: functions.py:average
axes: {n: [1024, 65536], world_size: 2}
tensors:
  gradient: {shape: [n], fill: ones}
args: [gradient]
check: {expect: {gradient: 1}}
timeout: {op: 10s}
