"""A torch op or any function."""
