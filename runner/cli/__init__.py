"""Argument handling, and a thin function per command."""
