"""These tests check that a segment is used again only when its receiver has let go of it."""

import pytest
from support import marks

pytestmark = [pytest.mark.once, pytest.mark.local("Segments are lent only within one machine.")]

LOADER = """
    import gc, torch
    from torch.utils.data import DataLoader, Dataset
    class Flat(Dataset):
        def __len__(self): return 80
        def __getitem__(self, i): return torch.full((150_000,), float(i))
    from nbpar.transfer.memory import reusable
    def collate(rows): return torch.utils.data.default_collate(rows), len(reusable.BATCH_SEGMENTS._all)
    loader = DataLoader(Flat(), 2, num_workers=1, collate_fn=collate, multiprocessing_context=nbpar.get_context())
    def is_right(n, batch): return bool((batch == torch.tensor([[2. * n], [2. * n + 1]])).all())
    """


@marks.torch
def test_a_loader_never_overwrites_a_batch_that_is_kept_in_any_form(nb):
    nb.run(LOADER)
    nb.run(
        "kept = [(n, batch[:, -9:].numpy()) for n, (batch, _) in enumerate(loader) if n % 3 < 2]"
    )
    assert nb.eval("all(is_right(n, torch.from_numpy(part)) for n, part in kept), len(kept)") == (
        True,
        27,
    )


@marks.torch
@marks.posix
def test_a_loader_reuses_the_batches_that_were_dropped_even_after_a_write(nb):
    nb.run(LOADER)
    nb.run("""
        found = [(is_right(n, batch), batch.zero_() is batch and count) for n, (batch, count) in enumerate(loader)]
        """)
    rights, counts = zip(*nb.eval("found"), strict=True)
    assert all(rights)
    assert 0 < max(counts) <= 6


@pytest.mark.parametrize(
    "make",
    ["np.arange(2.0**25).reshape(512, -1)", pytest.param("__import__('torch').arange(2**25).double().reshape(512, -1)", marks=[marks.torch, pytest.mark.full])],
)  # fmt: skip
def test_the_rows_of_a_very_large_array_travel_with_their_chunks(nb, make):
    nb.run(f"import numpy as np; big = {make}")
    nb.run("ends = [(n * 2.0**16, (n + 1) * 2.0**16 - 1) for n in range(512)]")
    nb.run(
        "def of(row): return float(row[0]), float(row[-1])\nbefore = nbpar.stats().segment_bytes"
    )
    assert nb.eval("nbpar.map(of, big) == ends, nbpar.stats().segment_bytes <= before") == (
        True,
        True,
    )
    assert nb.eval("nbpar.map(lambda rows: [*map(of, rows)], big, batch_size=7) == ends")
    assert nb.eval("nbpar.map(lambda n, row: of(row), range(512), big) == ends")
    nb.run("def keep(row): kept.append(row); return of(kept[0])\nkept = []")
    assert nb.eval("len(set(nbpar.map(keep, big)))") <= 2
    reply = nb.run(
        "def clear(row):\n if row[0] == 300 * 2**16: row[5] = -1\n return 0\nnbpar.map(clear, big); float(big.min())"
    )
    assert reply.result == 0
    assert "changed their copies of `big`" in reply.stderr
    assert (
        "item 300"
        in nb.fail(
            "nbpar.map(lambda row: 1 / (of(row)[0] - 300 * 2**16), big)", "ZeroDivisionError"
        ).traceback
    )
