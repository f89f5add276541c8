"""These tests send shared lists and dicts to workers."""

import pytest

pytestmark = pytest.mark.local("Shared memory belongs to one machine.")


@pytest.mark.once
def test_workers_read_records_with_classes_from_cells(nb):
    reply = nb.run(
        """
        import dataclasses, enum
        Kind = enum.Enum("Kind", "CAT DOG")
        @dataclasses.dataclass
        class Box:
            side: int
            kind: Kind
            def area(self): return self.side ** 2 * SCALE + len(boxes) * 0
        SCALE = 2
        boxes = nbpar.share(Box(i, Kind.CAT) for i in range(4))
        names = nbpar.share({"a": "x", ("b", 1): "y", Kind.DOG: "z"})
        areas = nbpar.map(lambda box: box.area(), boxes)
        found = nbpar.map(lambda key: names[key], ["a", ("b", 1), Kind.DOG])
        back = nbpar.map(lambda _: boxes[2:], [0])[0]
        areas, found, back == [Box(2, Kind.CAT), Box(3, Kind.CAT)]
        """
    )
    assert (reply.result, reply.stderr) == (([0, 2, 8, 18], ["x", "y", "z"], True), "")
    assert nb.eval("%%nbpar\n[box.side for box in nbpar.shard(boxes)]") == [[0, 1], [2, 3]]


@pytest.mark.once
def test_the_hint_about_a_large_copy_names_share_and_sharing_ends_it(nb):
    nb.run("rows = [str(i) * 2000 for i in range(2000)]\ndef count(rank): return len(rows)")
    assert "rows = nbpar.share(rows)" in nb.run("nbpar.spawn(count)").stderr
    reply = nb.run("rows = nbpar.share(rows)\nnbpar.spawn(count)")
    assert (reply.result, reply.stderr) == ([2000, 2000], "")
