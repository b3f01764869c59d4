"""Importers for the output of other tools: nccl-tests, NVBench and torch.profiler."""
