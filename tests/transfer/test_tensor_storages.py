"""These tests send quantized tensors, meta tensors and tensors that are mapped from files."""

import sys

import pytest
from support import marks

pytestmark = [marks.torch, pytest.mark.once]

QUANTIZED = """
    import torch, warnings
    data, scales = torch.randn(20, 100_000), torch.linspace(0.1, 0.2, 20)
    with warnings.catch_warnings(record=True):  # Newer versions deprecate quantized tensors.
        whole = torch.quantize_per_tensor(data, 0.1, 64, torch.quint8)
"""


def test_views_of_a_quantized_tensor_arrive_on_one_storage(nb):
    nb.run(QUANTIZED)
    nb.run(
        """
        rows = list(whole)
        def look(_):
            storages = {t.untyped_storage().data_ptr() for t in (whole, *rows)}
            return len(storages), rows[7].int_repr().sum().item()
        """
    )
    assert nb.eval("nbpar.spawn(look, workers=1) == [look(0)], look(0)[0]") == (True, 1)


def test_every_kind_of_quantized_tensor_survives_both_trips(nb):
    nb.run(QUANTIZED)
    nb.run(
        """
        small = data[:, :500].clone()
        values = [whole[:, 7], whole[3, 5:900], whole[:0]]
        for dtype in (torch.qint8, torch.qint32, torch.quint4x2):
            values.append(torch.quantize_per_tensor(small, 0.1, 3, dtype))
        for zeros in (torch.ones(20).long(), torch.ones(20)):
            values.append(torch.quantize_per_channel(small, scales, zeros, 0, torch.quint8))
        values.append(values[4][2:, 1::2])
        def same(a, b):
            return (a.dtype, a.qscheme()) == (b.dtype, b.qscheme()) and a.dequantize().equal(b.dequantize())
        """
    )
    assert nb.eval("list(map(same, values, nbpar.map(lambda t: t, values)))") == [True] * 9


def test_only_a_write_changes_the_digest_of_a_quantized_tensor(nb):
    nb.run(QUANTIZED)
    nb.run("from nbpar.transfer.mutations import full_digest\nbefore = full_digest(whole)")
    assert nb.eval("before is not None and full_digest(whole.clone()) == before")
    nb.run("whole[19, -1] = 99")
    assert nb.eval("full_digest(whole) != before")


def test_a_meta_tensor_keeps_its_shape(nb):
    nb.run("import torch\nplan = torch.empty(1 << 20, 1 << 20, device='meta')[5:9]")
    found = nb.eval("[(t.is_meta, *t.shape) for t in nbpar.map(lambda t: t, [plan])]")
    assert found == [(True, 4, 1 << 20)]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.local("Writes cannot go through to another machine.")
def test_a_write_reaches_a_mapped_file_only_if_it_is_shared(nb, tmp_path, shared):
    (tmp_path / "mapped").write_bytes(bytes(40_000))
    nb.run(
        f"""
        import torch
        mapped = torch.from_file("mapped", shared={shared}, size=40_000, dtype=torch.uint8)
        mapped[1] = 5
        def write(_):
            mapped[0] = 7
            return mapped[1].item()
        """
    )
    assert nb.eval("nbpar.spawn(write, workers=1)") == [5]
    # torch 2.4 does not say whether a mapping is shared, and of the systems only Linux does.
    is_known = sys.platform == "linux" or nb.eval("torch.__version__ >= (2, 5)")
    wanted = 7 if shared and is_known else 0
    assert (nb.eval("mapped[0].item()"), (tmp_path / "mapped").read_bytes()[0]) == (wanted, wanted)
    nb.run("del mapped")
