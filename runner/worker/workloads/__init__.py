"""What the worker of a kind builds with: its context, tensors and calls."""
