"""Planning, which turns axes into cases that are placed on devices or skipped.

It is pure: it is handed a record of each machine.
"""
