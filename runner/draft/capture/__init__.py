"""The config that `kernrig capture` writes."""
