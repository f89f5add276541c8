"""These cells set up the notebook that a test starts from."""

#: This undoes what the earlier tests in a shared kernel did.
RESET = """
    import nbpar, os, sys, time
    nbpar.uninstall()
    nbpar.setup(clear=True)
    from nbpar.transfer.reducers import rng
    for _name in sys.modules.keys() & rng.LIBRARIES: rng.unseed(_name)
    for _name in [n for n in globals() if n not in get_ipython().user_ns_hidden]:
        # torch.compile deletes the globals that it has added, such as __compiled_fn_1.
        if _name not in ("nbpar", "os", "sys", "time") and not (_name[:2] == "__" != _name[-2:]):
            del globals()[_name]
    Out.clear()
"""

MULTIPROCESSING = """
    import concurrent.futures as cf, dataclasses, threading, numpy as np
    ctx = nbpar.get_context()
    K = 10
    @dataclasses.dataclass
    class Point:
        x: object
        def scaled(self): return self.x * K
    def scale(p): return Point(p.scaled())
    def crash_on(i): return os._exit(3) if i == 2 else i
"""

TORCH = """
    import gc, random, warnings, numpy as np, psutil, torch, torch.distributed as dist
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel as DDP
    from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info
    warnings.filterwarnings("ignore", "This DataLoader will create")
    ctx = nbpar.get_context()
    class Noisy(Dataset):
        def __init__(self): self.x = torch.arange(24 * 5000.).reshape(24, -1)
        def __len__(self): return len(self.x)
        def __getitem__(self, i): return self.x[i] + torch.rand(1), random.random() + np.random.rand(), get_worker_info().id
    class Stream(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            return (torch.ones(i) * info.dataset.scale for i in range(info.id, 9, info.num_workers))
    class Net(nn.Module):
        def __init__(self): super().__init__(); self.a, self.b = nn.Linear(4, 8), nn.Linear(8, 1)
        def forward(self, x): return self.b(torch.tanh(self.a(x)))
    def flat(tree):
        return [v for part in tree for v in flat(part)] if isinstance(tree, (list, tuple)) else [tree.tolist()]
    torch.manual_seed(0)
    model, X, y = Net(), torch.randn(64, 4), torch.randn(64, 1)
    def train(net, mine):
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        for batch in torch.arange(64).split(16):
            opt.zero_grad(); nn.functional.mse_loss(net(X[mine(batch)]), y[mine(batch)]).backward(); opt.step()
    def gap(a, b): return max((p - q).abs().max().item() for p, q in zip(a.parameters(), b.parameters()))
"""
