# Overlapped calls recorded by torch.profiler. Open traces/*.merged.json in Perfetto.
kind: collective
op: all_reduce
size: 64KiB
overlap: true
trace: 50
