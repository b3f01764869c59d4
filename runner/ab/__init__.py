"""Comparing two versions of code: `ab`, `bisect`, `compare` and `history`."""
