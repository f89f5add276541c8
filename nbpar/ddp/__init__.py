"""This package sets up `torch.distributed` for the ranks of a run."""
