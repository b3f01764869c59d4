"""The pass of `kernrig capture`, which watches the ops and modules of a call."""
