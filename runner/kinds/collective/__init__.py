"""The operations of torch.distributed."""
