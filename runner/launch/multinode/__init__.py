"""Runs on several hosts, which torchrun or Slurm started."""
