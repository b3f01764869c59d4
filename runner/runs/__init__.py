"""A command from its plan to its stored and published results. session.py has the whole of a run."""
