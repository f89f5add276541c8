"""These tests check that what the user sets up in an unknown library reaches the workers."""

import textwrap

import nbformat
import pytest
from support import made_library, marks

pytestmark = pytest.mark.local("A host has its own site-packages.")

#: Each kind of setting has a statement that makes it, and one that takes it back.
SETTINGS = {
    "attribute": ("lib.LIMIT = 5", "lib.LIMIT = 1"),
    "property": ("lib.context.digits = 9", "lib.context.digits = 2"),
    "item": ("lib._OPTIONS['display']['width'] = 5", "lib._OPTIONS['display']['width'] = 80"),
    "computed key": ("k = 'a'; lib._REGISTRY[k] = str.upper", "del lib._REGISTRY[k]"),
    "list": ("lib.PATHS.append('mine')", "lib.PATHS.remove('mine')"),
    "removal": ("lib.unregister('builtin')", "lib.register('builtin', len)"),
    "global with a cache": ("lib.set_mode('fast')", "lib.set_mode('slow')"),
    "nested dict": (
        "lib.set_option('display', 'width', 5)",
        "lib.set_option('display', 'width', 80)",
    ),
    "registration": ("K = 3; lib.register('mine', lambda s: s * K)", "lib.unregister('mine')"),
    "decorator": ("@lib.register('mine')\ndef f(s): return s[::-1]", "lib.unregister('mine')"),
    "subclass": ("class Mine(lib.Plugin): pass", "lib.Plugin.known.clear()"),
    "thread-local": ("lib.use_language('fr')", "lib.use_language(None)"),
    "context variable": ("lib.set_depth(4)", "lib.set_depth(0)"),
    "closure": ("lib.set_level(4)", "lib.set_level(0)"),
    "patch": (
        "old = lib.Encoder.encode; lib.Encoder.encode = lambda s: 'mine'",
        "lib.Encoder.encode = old",
    ),
    "patch that wraps": (
        "import functools\nold = lib.describe\n@functools.wraps(old)\ndef new(): return 'mine'\nlib.describe = new",
        "lib.describe = old",
    ),
    "method of a hidden object": ("lib.install_hooks()", "lib._add_hook.__self__.table.clear()"),
    "unknown verb": ("lib.turbo()", "del lib.Encoder.fast"),
    "method that patches": ("c = lib.Clock(); c.hour = 3; c.start()", "c.stop()"),
    "method that sets a global": ("c = lib.Clock(); c.hour = 3; c.use()", "c.hour = 1; c.use()"),
    "method that registers": (
        "d = lib.Document(); d.register_format('odt'); d.register_author('me')",
        "d.writer.formats.clear()",
    ),
    "proxy with a hash": ("lib.settings.configure(a=1)", "lib.settings.configure()"),
    "keys that look alike": (
        "k = next(iter(lib.BY_FUNCTION)); lib.BY_FUNCTION[k] = 'first'",
        "lib.BY_FUNCTION[k] = 'one'",
    ),
    "mock of an attribute": (
        "from unittest import mock\np = mock.patch.object(lib, 'LIMIT', 5); p.start()",
        "p.stop()",
    ),
    "mock of a dict": (
        "from unittest.mock import patch\np = patch.dict(lib._REGISTRY, a=str.upper); p.start()",
        "p.stop()",
    ),
    "in a function": ("def configure(n): lib.LIMIT = n\nconfigure(5)", "configure(1)"),
    "in a magic": ("%%capture\nlib.set_level(4)", "%time lib.set_level(0)"),
    "with": (
        "block = lib.context.wider(64)\nif False:\n  with lib.context.wider(1): pass\nblock.__enter__()",
        "block.__exit__(None, None, None)",
    ),
}
BOTH = "nbpar.spawn(lambda _: lib.state()), lib.state()"


@pytest.fixture
def name(nb, tmp_path):
    """Import the made library as `lib`, and return its real name."""
    return made_library.install(nb, tmp_path)


def same_state(nb):
    reply = nb.run(BOTH)
    in_workers, own = reply.result
    assert in_workers == [own] * 2
    assert "Warning" not in reply.stderr
    return own


@pytest.mark.once
@pytest.mark.parametrize("kind", marks.sampled(SETTINGS, 4))
def test_a_setting_arrives_and_is_changed_back(nb, name, kind):
    make, take_back = SETTINGS[kind]
    fresh = same_state(nb)
    nb.run(make)
    assert same_state(nb) == same_state(nb) != fresh
    nb.run(take_back)
    assert same_state(nb) == fresh


@pytest.mark.once
def test_a_mock_by_its_dotted_name(nb, name):
    cell = f"""
        from unittest.mock import patch
        with patch("{name}.Encoder.encode", lambda self: "mock"):
            got = nbpar.map(lambda _: lib.Encoder().encode(), [0])
        got + nbpar.map(lambda _: lib.Encoder().encode(), [0])
    """
    assert nb.eval(cell) == ["mock", "stock"]


@pytest.mark.once
@pytest.mark.parametrize("file", ["my settings.py", marks.full("settings.ipynb")])
def test_a_file_that_was_run_and_then_edited(nb, name, tmp_path, file):
    for statement, key in (("lib.set_level(4)", "level"), ("lib.LIMIT = 4", "limit")):
        text = f"import {name} as lib\n{statement}"
        if file.endswith(".ipynb"):
            text = nbformat.writes(
                nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(text)])
            )
        (tmp_path / file).write_text(text)
        nb.run(f'%run -t "{file}"')
        assert same_state(nb)[key] == 4


@pytest.mark.once
def test_a_library_inside_a_namespace_package(nb, name, tmp_path):
    (tmp_path / "site-packages" / f"{name}_space").mkdir()
    (tmp_path / "site-packages" / f"{name}_space" / "part.py").write_text(made_library.SOURCE)
    nb.run(f"importlib.invalidate_caches()\nfrom {name}_space import part as lib\nlib.LIMIT = 5")
    assert same_state(nb)["limit"] == 5


@pytest.mark.once
def test_settings_keep_their_order_when_one_imports_more_of_its_package(nb, name, tmp_path):
    (package := tmp_path / "site-packages" / f"{name}_lazy").mkdir()
    (package / "part.py").touch()
    source = """
        class Themes:
            known, chosen = "plain", "plain"
            def __setattr__(self, name, value):
                from . import part
                assert name == "known" or value in self.known
                super().__setattr__(name, value)
        themes = Themes()
    """
    (package / "__init__.py").write_text(textwrap.dedent(source))
    reply = nb.run(
        f"""
        importlib.invalidate_caches()
        import {name}_lazy as lazy
        lazy.themes.known = "plain dark"; lazy.themes.chosen = "dark"
        nbpar.map(lambda _: lazy.themes.chosen, [0])
        """
    )
    assert (reply.result, reply.stderr) == (["dark"], "")


ENTRY_POINTS = {
    "map": "nbpar.map(work, [0])",
    "loop": "%%nbpar --loop\n[work(i) for i in range(1)]",
    "cell": "%%nbpar -n 1\nwork(0)",
    "executor": "with nbpar.Executor(1) as pool: got = list(pool.map(work, [0]))\ngot",
    "pool": "with nbpar.get_context().Pool(1) as pool: got = pool.map(work, [0])\ngot",
    "process": "c = nbpar.get_context(); q = c.Queue(); p = c.Process(target=lambda: q.put(work(0)))\np.start(); got = [q.get(timeout=60)]; p.join(); got",
    "nested": "nbpar.map(lambda _: nbpar.map(work, [0], workers=1)[0], [0])",
}


@pytest.mark.parametrize("entry", marks.sampled(ENTRY_POINTS, 4))
def test_every_entry_point_gets_the_state(nb, name, entry):
    nb.run(
        f"""
        lib.context.digits = 9
        lib.register("mine", lambda s: s * 2)
        def work(_):
            import {name} as late
            return late.state()["bits"], late.state()["registry"]
        """
    )
    assert nb.eval(ENTRY_POINTS[entry]) == [(36, {"builtin": 3, "mine": "abcabc"})]


@marks.torch
@pytest.mark.full
def test_a_loaders_workers_get_the_state(nb, name):
    nb.run(
        """
        import torch
        lib.set_level(4)
        class Levels:
            def __len__(self): return 2
            def __getitem__(self, i): return lib.level()
        loader = torch.utils.data.DataLoader(Levels(), num_workers=1, multiprocessing_context=nbpar.get_context())
        """
    )
    assert nb.eval("[int(batch) for batch in loader]") == [4, 4]


@pytest.mark.full
def test_a_script_and_the_cells_before_loading(script, new_kernel, tmp_path):
    kernel = new_kernel(load=False)
    name = made_library.install(kernel, tmp_path)
    kernel.run("lib.set_level(4)")
    assert kernel.eval("import nbpar\nnbpar.map(lambda _: lib.level(), [0])") == [4]
    code = f"""
        import nbpar
        def main():
            import {name} as lib
            lib.set_level(7)
            print(nbpar.map(lambda _: lib.level(), [0]))
        main()
    """
    done = script(code, PYTHONPATH=str(tmp_path / "site-packages"))
    assert (done.stdout, done.stderr) == ("[7]\n", "")


@pytest.mark.once
def test_a_setting_that_changes_within_one_cell(nb, name):
    cell = """
        got = []
        for digits in (2, 9, 2):
            got += nbpar.map(lambda _: lib.context.digits, [0])
            lib.context.digits = digits
        with lib.context.wider(64): got += nbpar.map(lambda _: lib.context.digits, [0])
        got + nbpar.map(lambda _: lib.context.digits, [0])
    """
    assert nb.eval(cell) == [2, 2, 9, 16, 2]


@pytest.mark.once
def test_no_statement_is_run_again(nb, name, tmp_path):
    nb.run("lib.set_mode('fast'); lib.save('saved'); os.remove('saved')")
    assert same_state(nb)["mode"] == "fast"
    assert (tmp_path / "calls").read_text().split() == [str(nb.process.pid)]
    assert not (tmp_path / "saved").exists()


@pytest.mark.once
@pytest.mark.parametrize("names", ["context", "*"])
def test_a_librarys_object_stays_the_librarys(nb, name, names):
    nb.run(f"from {name} import {names}\ncontext.digits = 5")
    assert nb.eval("nbpar.map(lambda _: (context is lib.context, context.digits), [0])") == [
        (True, 5)
    ]


@pytest.mark.once
def test_so_does_a_sentinel(nb, name):
    nb.run("held = [lib.SKIP, lib.UNSET]")
    assert nb.eval("nbpar.map(lambda _: held == [lib.SKIP, lib.UNSET], [0])") == [True]


@pytest.mark.once
def test_a_registration_that_cannot_be_found_gets_a_warning(nb, name):
    nb.run("lib.register_hidden(int, str)")
    assert nb.run(BOTH).stderr.count("cannot see what `lib.register_hidden(int, str)` sets") == 1


@pytest.mark.once
@pytest.mark.parametrize(
    "statement", ["lib.current().digits = 9", "lib.reconfigure(threading.Lock())"]
)
def test_so_does_another_change_that_cannot_be_followed(nb, name, statement):
    nb.run(f"import threading\n{statement}")
    assert nb.run(BOTH).stderr.count(f"`{statement}`") == 1


@pytest.mark.once
def test_a_change_to_one_of_the_users_objects_gets_none(nb, name):
    nb.run(
        """
        import operator
        table = {}; operator.setitem(table, 1, 2)
        lib.Context().digits = 3
        def mine(): return table
        mine()["key"] = 1
        """
    )
    same_state(nb)


@pytest.mark.once
def test_a_registered_function_sees_the_variables_as_they_are_now(nb, name):
    nb.run("K = 1; lib.register('mine', lambda s: K)")
    assert same_state(nb)["registry"]["mine"] == 1
    nb.run("K = 2")
    assert same_state(nb)["registry"]["mine"] == 2


@pytest.mark.once
def test_what_cannot_be_copied_gets_one_warning_whose_remedy_works(nb, name):
    statement = "lib.set_sink(open('log', 'w'))"
    nb.run(statement)
    assert nb.run("nbpar.spawn(abs)").stderr == ""  # These workers do not use the library.
    use = "nbpar.spawn(lambda _: lib._sink is not None)"
    warned = nb.run(use).stderr
    assert warned.count(f"`{statement}` could not be copied") == 1
    assert "is an open file" in warned
    assert "%%nbpar --setup" in warned
    assert nb.run(use).stderr == ""
    nb.run(f"%%nbpar --setup\n{statement}")
    reply = nb.run(f"got = {use}\nlib._sink.close(); lib._sink = None; got")
    assert (reply.result, reply.stderr) == ([True, True], "")


@pytest.mark.once
def test_state_that_is_kept_in_c(new_kernel):
    nb = new_kernel()
    nb.run("import codecs, csv, socket\ncsv.field_size_limit(99); socket.setdefaulttimeout(70)")
    reply = nb.run(
        """
        got = nbpar.map(lambda _: (csv.field_size_limit(), socket.getdefaulttimeout()), [0])
        codecs.register_error("mine", lambda error: ("?", error.end))
        got
        """
    )
    assert (reply.result, reply.stderr) == ([(99, 70)], "")
    warned = nb.run("nbpar.spawn(abs, workers=2)").stderr
    assert warned.count("`codecs.register_error('mine',") == 1


@pytest.mark.once
def test_an_import_that_registers_comes_with_the_library_it_extends(nb, name, tmp_path):
    plugin = f"""
        import {name}
        def register(): {name}.register("plugin", str.upper)
        register()
    """
    names = [
        made_library.install(nb, tmp_path, textwrap.dedent(plugin), "plugin"),
        made_library.install(nb, tmp_path, f"import {name}\nX = {name}.level()", "user"),
    ]
    loaded = f"[name in sys.modules for name in {names}]"
    assert nb.eval(f"nbpar.map(lambda _: {loaded}, [0])") == [[False, False]]
    assert same_state(nb)["registry"]["plugin"] == "ABC"
    assert nb.eval(f"nbpar.map(lambda _: lib and {loaded}, [0])") == [[True, False]]


@pytest.mark.once
@pytest.mark.parametrize(
    "change", ["lib.LIMIT = 5", "lib.set_level(4)", marks.full("lib.register('mine', len)")]
)
def test_a_setting_that_a_run_changes_does_not_reach_the_next(nb, name, change):
    fresh = same_state(nb)
    assert nb.eval(f"%%nbpar\n{change}\nlib.state()") != [fresh] * 2
    assert same_state(nb) == fresh


@pytest.mark.once
def test_nor_does_a_singleton(nb, name):
    for word in ("first", "second"):
        assert nb.eval(f"nbpar.spawn(lambda _: lib.Engine({word!r}).name)") == [word] * 2


@pytest.mark.once
def test_workers_stay_warm_when_they_change_nothing(nb, name):
    nb.run("lib.set_level(4); lib.register('mine', lambda s: s)\ndef unused(): lib.set_mode('x')")
    pids = "nbpar.spawn(lambda _: lib.state() and os.getpid())"
    assert nb.eval(pids) == nb.eval(f"lib.set_level(5)\n{pids}")


@pytest.mark.once
@pytest.mark.full
def test_a_package_that_changes_on_disk(new_kernel, tmp_path):
    nb = new_kernel()
    name = made_library.install(nb, tmp_path, "def f(_): return 'old'")
    assert nb.run("nbpar.map(lib.f, [0])").stderr == ""
    (tmp_path / "site-packages" / f"{name}.py").write_text("def f(_): return 'the new one'")
    reply = nb.run("nbpar.spawn(lib.f, workers=2)")
    assert reply.result == ["the new one"] * 2
    assert reply.stderr.count(f"{name} was changed on disk") == 1


@pytest.mark.once
def test_the_notebooks_finalizers_are_no_setting(nb):
    """Watching their registry would keep the data that nbpar's own finalizers free."""
    nb.run("""
        import weakref
        class Owner: pass
        owner, data = Owner(), Owner()
        weakref.finalize(owner, id, data)
        data = weakref.ref(data)
        """)
    assert nb.run("nbpar.map(abs, [1])").stderr == ""
    assert nb.eval("del owner; data() is None")
