"""A command from its plan to its stored and published results. run.py has the whole of a run."""
