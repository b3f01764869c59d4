"""Verdicts on whether something got slower."""
