"""These tests check that a pinned object reaches each worker once, and stays as it was pinned."""

import pytest
from support import marks
from support.kernel import wait_until

SETUP = """
    import collections, dataclasses, gc, json, random, numpy as np
    class Counted:
        "Each process counts how often it has rebuilt one of these."
        def __init__(self, words): self.words, self._cache = words, {}
        def __setstate__(self, state):
            vars(self).update(state)
            sys.rebuilt = getattr(sys, "rebuilt", 0) + 1
        def length(self, word): return self._cache.setdefault(word, len(word) * SCALE)
    SCALE = 1
    def rebuilt(): return nbpar.spawn(lambda _: vars(sys).pop("rebuilt", 0))
    rebuilt();
    """


@pytest.fixture
def nb(nb):
    nb.run(SETUP)
    return nb


@pytest.mark.cluster_sample
def test_each_worker_receives_a_pin_once_across_cells_and_entry_points(nb):
    nb.run("model = nbpar.pin(Counted(['a']))")
    for scale in (1, 2):
        reply = nb.run(f"SCALE = {scale}\nnbpar.spawn(lambda _: model.length('x' * SCALE))")
        assert (reply.result, reply.stderr) == ([scale**2] * 2, "")
    assert nb.eval("%%nbpar\nisinstance(model, Counted), model.words") == [(True, ["a"])] * 2
    nb.run("holder = {'inner': [model]}")
    assert nb.eval("nbpar.map(lambda _: holder['inner'][0] is model, range(4))") == [True] * 4
    assert nb.eval("nbpar.map(lambda m: m.words, [model] * 2)") == [["a"]] * 2
    nb.run("%%nbpar --loop\nout = []\nfor i in range(4):\n    out.append(len(model.words) + i)")
    assert nb.eval("out, type(nbpar.map(lambda _: model, [0])[0]) is Counted") == (
        [1, 2, 3, 4],
        True,
    )
    assert nb.eval("rebuilt()") == [1, 1]


@pytest.mark.once
@pytest.mark.parametrize(
    "value",
    ["{'a': [1]}", "[1, 2]", "(1, [2])", "{1, 2}", "'text'", "b'ab'", "collections.Counter('aab')", "3", "None", "len"],
)  # fmt: skip
def test_a_pin_works_as_its_original_does_here_and_in_the_workers(nb, value):
    nb.run(f"original = {value}\npinned = nbpar.pin(original)")
    assert nb.eval("pinned == original, isinstance(pinned, type(original))") == (True, True)
    same = "lambda _: pinned == original and type(pinned) is type(original)"
    for workers in (2, 2):
        assert nb.eval(f"nbpar.spawn({same}, workers={workers})") == [True] * workers
    assert nb.eval("import pickle; type(pickle.loads(pickle.dumps(pinned))) is type(original)")


@pytest.mark.once
@pytest.mark.parametrize(
    ("make", "change", "read", "says"),
    [
        ("{'a': 1}", "x['a'] = 2", "p['a']", "The original `x` has changed"),
        ("{'a': 1}", "p['a'] = 2", "p['a']", "`p` has changed"),
        ("dict.fromkeys(range(10**5), 1)", "x[-1] = 2", "p[0]", "The original `x` has changed"),
        ("{'k': 1, 'all': dict.fromkeys(range(10**6))}", "p['k'] = 2", "p['k']", "`p` has changed"),
        (
            "Counted(collections.Counter(range(10**6)))",
            "p.words[-1] = 2",
            "p.words[0]",
            "`p` has changed",
        ),
        ("np.ones(10**6)", "x += 1", "int(p[5])", "The original `x` has changed"),
        ("Counted([1])", "x.words[0] = 2", "p.words[0]", "The original `x` has changed"),
        ("lambda: SCALE", "SCALE = 2", "p()", "`SCALE` has changed"),
    ],
)
def test_a_later_change_is_not_sent_and_gets_a_warning(nb, make, change, read, says):
    nb.run(f"x = {make}\np = nbpar.pin(x)")
    assert nb.run(f"nbpar.spawn(lambda _: {read})").stderr == ""
    reply = nb.run(f"{change}\nnbpar.spawn(lambda _: {read})")
    assert reply.result == [1, 1]
    assert says in reply.stderr
    assert "call nbpar.pin again" in reply.stderr


@pytest.mark.once
def test_pinning_again_sends_the_change_and_a_filled_cache_is_no_change(nb):
    nb.run("p = nbpar.pin(Counted([1])); p.words.append(2); p = nbpar.pin(p); p.length('abc')")
    reply = nb.run("nbpar.spawn(lambda _: p.words)")
    assert (reply.result, reply.stderr) == ([[1, 2]] * 2, "")


@pytest.mark.parametrize(
    ("make", "write", "read"),
    [
        ("{'a': [1]}", "p['a'].append(2)", "p['a'][-1]"),
        ("{'a': 1}", "p.update(b=p.pop('a'))", "p['a']"),
        ("[[1, 1], []]", "p[1].append(p[0].pop())", "len(p[0]) - 1"),
        ("Counted([1])", "p.words.append(2)", "p.words[-1]"),
        ("Counted(np.ones(10**6))", "p.words.__setitem__(77_777, 2)", "int(p.words[77_777])"),
        ("lambda seen=[1]: seen", "p().append(2)", "p()[-1]"),
        ("(lambda seen: lambda: seen)([1])", "p().append(2)", "p()[-1]"),
    ],
)
def test_no_workers_write_to_a_pin_reaches_a_later_cell(nb, make, write, read):
    nb.run(f"p = nbpar.pin({make})")
    assert "changed their copies of `p`" in nb.run(f"nbpar.spawn(lambda _: {write})").stderr
    assert nb.eval(f"nbpar.spawn(lambda _: {read})") == [1, 1]


@pytest.mark.once
def test_swapping_a_pins_arrays_is_a_write(nb):
    nb.run("p = nbpar.pin([np.zeros(1000), np.ones(1000)])")
    assert "changed their copies of `p`" in nb.run("nbpar.spawn(lambda _: p.reverse())").stderr
    assert nb.eval("nbpar.spawn(lambda _: int(p[0][0]))") == [0, 0]


@pytest.mark.once
def test_a_write_to_a_large_pin_or_to_its_class_does_not_last_either(nb):
    nb.run("p = nbpar.pin([[n] for n in range(200_000)]); nbpar.spawn(lambda _: len(p));")
    nb.run("nbpar.spawn(lambda _: p[7].append(0))")
    assert nb.eval("nbpar.spawn(lambda _: p[7])") == [[7], [7]]
    nb.run(
        "r = nbpar.pin(Counted([[n] for n in range(20_000)])); nbpar.spawn(lambda _: r.words[0]);"
    )
    wrote = nb.run("nbpar.spawn(lambda _: r.words[7].append(0))")
    reply = nb.run("nbpar.spawn(lambda _: r.words[7])")
    assert reply.result == [[7], [7]]
    assert "changed" in wrote.stderr + reply.stderr
    assert "nbpar.spawn(lambda _: r.words[7]" in wrote.stderr + reply.stderr  # It quotes the line.
    nb.run("s = nbpar.pin([1]); nbpar.spawn(lambda _: s.__setitem__(0, 1.0));")
    assert nb.eval("nbpar.spawn(lambda _: repr(s))") == ["[1]", "[1]"]
    nb.run("q = nbpar.pin(Counted([])); nbpar.spawn(lambda _: setattr(type(q), 'extra', 1));")
    assert nb.eval("nbpar.spawn(lambda _: hasattr(q, 'extra'))") == [False, False]


@pytest.mark.once
def test_a_generator_inside_a_pin_has_a_stream_for_each_item(nb):
    nb.run("p = nbpar.pin(Counted(random.Random(0)))\ndef draw(_): return p.words.random()")
    first, second = (nb.eval("nbpar.map(draw, range(6), seed=1)") for _ in range(2))
    assert first == second
    assert len(set(first)) == 6


@pytest.mark.local("It looks at the pool's workers.")
@pytest.mark.parametrize("make", ["Counted([])", "{'a': 1}", "(1, [2])"])
def test_status_shows_a_pin_until_the_notebook_drops_it(nb, make):
    nb.run(f"vocab = nbpar.pin({make}); nbpar.spawn(lambda _: bool(vocab));")
    assert "pinned         `vocab`" in (status := nb.run("%nbpar status").stdout)
    assert "held by 2 workers" in status
    nb.run("del vocab; from nbpar.runtime.pool.local import POOL")
    # The monitor's thread may still be looking at the run.
    wait_until(lambda: "pinned" not in nb.run("%nbpar status").stdout)
    wait_until(lambda: not nb.eval("any(worker.held for worker in POOL.workers())"))


@pytest.mark.local("Executors and processes stay on the notebook's machine.")
def test_executors_and_processes_take_pins(nb):
    nb.run("p = nbpar.pin(Counted([1]))\ndef read(_=0): return len(p.words)")
    nb.run("with nbpar.Executor(2) as pool: found = list(pool.map(read, range(8)))")
    assert nb.eval("found") == [1] * 8
    assert max(nb.eval("rebuilt()")) == 1
    nb.run("ctx = nbpar.get_context(); q = ctx.Queue()")
    nb.run("child = ctx.Process(target=lambda: q.put((p, read()))); child.start()")
    assert nb.eval("got = q.get(timeout=60); child.join(); got[0].words, got[1]") == ([1], 1)


@pytest.mark.once
def test_what_cannot_be_sent_cannot_be_pinned(nb):
    reply = nb.fail(
        "import sqlite3; db = Counted(sqlite3.connect(':memory:')); nbpar.pin(db)", "TransferError"
    )
    assert "db.words" in reply.message


@marks.torch
@pytest.mark.once
def test_a_pinned_model_is_kept_after_a_forward_pass(nb):
    nb.run("""
        import torch
        class Net(torch.nn.Module):
            def __init__(self): super().__init__(); self.layer, self.note = torch.nn.Linear(300, 300), Counted([])
            def forward(self, x): return self.layer(x).sum().item()
        net, x = nbpar.pin(Net().eval()), torch.ones(300)
        """)
    for _ in range(3):
        reply = nb.run("nbpar.spawn(lambda _: net(x)) == [net(x)] * 2")
        assert (reply.result, reply.stderr) == (True, "")
    assert nb.eval("rebuilt()") == [1, 1]


@pytest.mark.once
@pytest.mark.parametrize(
    ("make", "remedy"),
    [("set(range(2 * 10**6))", "pin"), ("[bytes(n) for n in range(5000)]", "share"), ("Counted(bytes(9 << 20))", "pin")],
)  # fmt: skip
def test_the_hint_for_a_large_variable_names_a_remedy_that_works(nb, make, remedy):
    call = "nbpar.spawn(lambda _: bool(big))"
    assert f"big = nbpar.{remedy}(big)" in nb.run(f"big = {make}\n{call}").stderr
    assert nb.run(f"big = nbpar.{remedy}(big)\n{call}").stderr == ""


@pytest.mark.once
@pytest.mark.parametrize(
    ("make", "part"), [("words", ""), ("{'a': words}", "['a']"), ("Counted(words)", ".words")]
)
def test_a_pins_sets_keep_their_order_and_reading_them_is_no_write(nb, make, part):
    nb.run(f"words = {{f'w{{n}}' for n in range(30)}}; p = nbpar.pin({make})")
    for _ in range(2):
        reply = nb.run(
            f"[list(p{part}), *nbpar.spawn(lambda _: list(p{part}))] == [list(words)] * 3"
        )
        assert (reply.result, reply.stderr) == (True, "")


@pytest.mark.once
def test_a_pinned_objects_class_follows_the_notebook(nb):
    nb.run("p = nbpar.pin(Counted([])); Counted.extra = 1")
    assert nb.eval("nbpar.spawn(lambda _: hasattr(p, 'extra'))") == [True, True]
    assert nb.eval("del Counted.extra; nbpar.spawn(lambda _: hasattr(p, 'extra'))") == [
        False,
        False,
    ]


@pytest.mark.once
@pytest.mark.local("Its folder is the kernel's.")
def test_a_store_goes_by_the_pin_that_the_workers_have(nb):
    call = "list(nbpar.map(lambda n: p.words * n, range(3), to='folder'))"
    assert nb.eval(f"p = nbpar.pin(Counted(2)); p.words = 10; {call}") == [0, 2, 4]
    assert nb.eval(call) == [0, 2, 4]
    assert "`p`" in nb.fail(f"p = nbpar.pin(p); {call}", "NbparError").message


@marks.needs("sklearn")
@pytest.mark.once
@pytest.mark.full
def test_a_librarys_setting_that_a_worker_makes_on_a_pin_does_not_last(nb):
    nb.run("import sklearn.preprocessing as sp; p = nbpar.pin(sp.StandardScaler().fit([[1], [2]]))")
    nb.run("nbpar.spawn(lambda _: bool(p.set_output(transform='pandas')));")
    assert nb.eval("nbpar.spawn(lambda _: type(p.transform([[1]])) is np.ndarray)") == [True, True]


@marks.torch
@pytest.mark.once
@pytest.mark.full
def test_a_pinned_compiled_model_is_compiled_once(nb):
    nb.run("""
        import torch
        class Net(torch.nn.Module):
            def __init__(self): super().__init__(); self.layer, self.norm = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)
            def forward(self, x): return torch.relu(self.norm(self.layer(x)))
        net, x = nbpar.pin(torch.compile(Net().eval(), backend="eager")), torch.ones(2, 4)
        def graphs(_): return net(x).sum().item(), torch._dynamo.utils.counters["stats"]["unique_graphs"]
        """)
    replies = [nb.run("nbpar.spawn(graphs, workers=1)") for _ in range(3)]
    assert [(reply.result, reply.stderr) for reply in replies] == [(replies[0].result, "")] * 3
