"""From YAML files and overrides to validated jobs.

sweep.py lists a command's jobs. For each, compose.py has Hydra choose the files, merge.py lays them and the arguments
over each other, and job.py validates the result against schema.py.
"""
