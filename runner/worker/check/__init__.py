"""The check of a case's answer. checker.py has its steps, and tolerances.py says how far a value may be off."""
