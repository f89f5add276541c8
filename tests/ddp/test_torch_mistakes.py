"""This test makes the common mistakes with torch that would be silently wrong, or hang."""

import pytest
from support import marks


@pytest.mark.once
@pytest.mark.local("Pools, processes and loaders stay on the kernel's machine.")
@marks.torch
@pytest.mark.full
def test_each_mistake_gets_an_error_or_a_warning(nb):
    nb.run(
        "import torch\nfrom torch.utils.data import DataLoader\nnet = torch.nn.Linear(4, 1); opt = torch.optim.SGD(net.parameters(), 0.1)"
    )
    assert (
        "Shard the dataset"
        in nb.fail("%%nbpar\nnbpar.shard(DataLoader(range(9), shuffle=True))", "TypeError").message
    )
    cell = "p = nbpar.get_context().Process(target=torch.nn.init.ones_, args=(net.bias,)); p.start(); p.join()"
    assert "share_memory" in nb.run(cell).stderr
    uneven = """
        %%nbpar --ddp
        wrapped = torch.nn.parallel.DistributedDataParallel(net)
        for batch in DataLoader(nbpar.shard(torch.ones(17, 4)), batch_size=8): wrapped(batch).sum().backward()
        """
    assert "Rank 1 has finished, but rank 0 is waiting" in nb.fail(uneven, "NbparError").message
    stderr = nb.run("%%nbpar --keep net\nnet(torch.ones(4)).backward(); opt.step()").stderr
    assert "`opt` is not kept" in stderr
    assert "--out net" not in stderr
