"""Whether the code gives the right answer, on every call and for any values."""
