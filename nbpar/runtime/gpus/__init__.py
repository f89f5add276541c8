"""This package looks after the GPUs that workers use through torch.

Nothing in it starts CUDA in any process, or imports torch. `transfer.reducers.gpu_tensors` sends
the data.
"""
