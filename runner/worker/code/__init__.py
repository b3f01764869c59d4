"""The user's Python code: where it is imported from, what was loaded, and what it leaves behind."""
