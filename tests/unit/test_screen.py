"""These tests check which of a worker's output becomes lines, and which stays a live bar."""

import pytest

from nbpar.runtime.run.screen import Screen

UP, DOWN = "\x1b[A", "\x1b[B"


def nested(down, epochs=3):
    """Return what tqdm writes, piece by piece, for two bars of which the inner is not left."""
    pieces = []
    for epoch in range(epochs):
        pieces.append(f"\repoch {epoch}")
        for text in [*(f"batch {n}" for n in range(50)), "        "]:
            pieces += [down, f"\r{text}", UP]
    return [*pieces, "\repoch done", "\n"]


@pytest.mark.parametrize(
    ("text", "lines", "live"),
    [
        ("a\n\nb\r\nc", "a\n\nb\n", ["c"]),
        ("\r1%\r2%", "", ["2%"]),
        ("1%\r2%\rdone\nnext\n", "done\nnext\n", []),
        ("\rbar\r   \r", "", []),
        ("\rbar\r   \rwritten\n\rbar", "written\n", ["bar"]),
        (f"\router{DOWN}\rinner{UP}", "", ["outer", "inner"]),
        (f"\router{DOWN}\rinner{UP}printed\n", "printed\n", []),
        (f"\router{DOWN}\rinner 1{UP}\rinner 2\n\router", "inner 2\n", ["outer"]),
        (f"{DOWN}\rsecond 1{UP}\rsecond 2\n", "second 2\n", []),
    ],
)
@pytest.mark.parametrize("size", [1, 1000])
def test_lines_and_bars_do_not_depend_on_how_the_text_is_cut(text, lines, live, size):
    screen = Screen()
    pieces = text.replace(UP, "↑").replace(DOWN, "↓")
    pieces = [pieces[at : at + size] for at in range(0, len(pieces), size)]
    fed = (screen.feed(piece.replace("↑", UP).replace("↓", DOWN)) for piece in pieces)
    assert ("".join(fed), screen.live) == (lines, live)


def test_a_workers_nested_bars_leave_one_line():
    assert "".join(map(Screen().feed, nested(DOWN))) == "epoch done\n"


def test_another_programs_nested_bars_leave_one_stale_line_and_hold_back_no_text():
    screen = Screen()
    pieces = [*nested("\n"), "printed\n", "\rnext 1", "\n", "\rlast 1", "\rlast 2"]
    assert "".join(map(screen.feed, pieces)) == "epoch 0\nepoch done\nprinted\nnext 1\n"
    assert screen.finish() == "last 2\n"
