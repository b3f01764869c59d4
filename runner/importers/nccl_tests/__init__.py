"""The text and JSON that nccl-tests prints."""
