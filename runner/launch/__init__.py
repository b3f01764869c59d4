"""The supervisor's side of measuring: processes, deadlines, blame and other hosts."""
