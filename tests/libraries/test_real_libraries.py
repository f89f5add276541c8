"""These tests set real libraries up as their own manuals do, and compare workers with serial code."""

import pytest
from support import marks
from support.adapter_table import has_version

TF32_NAME, TF32_VALUE = (
    ("fp32_precision", "tf32") if has_version("torch", 2, 9) else ("allow_tf32", True)
)


def case(name, library, cell, *, slow=True):
    """Return a case whose cell defines `work`. A ``slow`` library is one of the separate tier."""
    tier = pytest.mark.libraries if slow else pytest.mark.full
    return pytest.param(cell, id=name, marks=[tier, marks.needs(library)])


CASES = [
    case(
        "standard library",
        "json",
        """
        import calendar, json, mimetypes
        from fractions import Fraction
        calendar.setfirstweekday(6)
        mimetypes.add_type("a/b", ".zzz")
        json.JSONEncoder.default = lambda self, value: float(value)
        def work(n): return calendar.firstweekday(), mimetypes.guess_type("a.zzz"), json.dumps(Fraction(1, n))
        """,
        slow=False,
    ),
    case(
        "pandas",
        "pandas",
        """
        import numpy as np, pandas as pd
        from tqdm import tqdm
        tqdm.pandas(disable=True)
        pd.options.display.float_format = "{:.1f}".format
        pd.set_option("display.max_seq_items", 3)
        np.set_printoptions(formatter={"float": lambda x: "f"})
        np.add(1, 2); np.setdiff1d([1], [2]); np.save("a", [1]); np.random.seed(0)
        @pd.api.extensions.register_series_accessor("twice")
        class Twice:
            def __init__(self, series): self.values = series * 2
        def work(n):
            values = pd.Series([n / 3]).twice.values.progress_apply(abs)
            return values.to_string(), str(np.ones(1)), repr(pd.Index(list("abcdef")))
        """,
        slow=False,
    ),
    case(
        "matplotlib",
        "matplotlib",
        """
        import matplotlib as mpl, matplotlib.pyplot as plt
        plt.style.use("ggplot"); plt.figure(); plt.plot([1]); plt.title("x"); plt.close()
        plt.colormaps.register(mpl.colors.ListedColormap(["red"], name="mine"))
        def work(n): return plt.rcParams["axes.grid"], plt.get_cmap("mine").N, plt.get_fignums()
        """,
        slow=False,
    ),
    case(
        "torch",
        "torch",
        f"""
        import torch
        torch.manual_seed(0); torch.cuda.empty_cache(); torch.nn.init.zeros_(torch.ones(1))
        torch.set_printoptions(precision=2)
        torch.backends.cuda.matmul.{TF32_NAME} = {TF32_VALUE!r}
        torch.autocast("cpu").__enter__()
        def work(n): return str(torch.ones(1, 1) / 3 @ torch.ones(1, n)), torch.backends.cuda.matmul.{TF32_NAME}
        """,
        slow=False,
    ),
    case(
        "scikit-learn",
        "sklearn",
        """
        from sklearn.experimental import enable_iterative_imputer
        def work(n):
            import sklearn.impute
            return sklearn.impute.IterativeImputer.__name__
        """,
        slow=False,
    ),
    case(
        "mpmath",
        "mpmath",
        """
        from mpmath import *
        mp.dps = 50
        def work(n):
            with mp.workdps(20): short = str(sqrt(n + 1))
            return short, str(mp.sqrt(n + 1))
        """,
    ),
    case(
        "jax",
        "jax",
        """
        import jax, jax.numpy as jnp
        jax.config.update("jax_enable_x64", True)
        def work(n): return str(jnp.asarray(n / 3).dtype)
        """,
    ),
    case(
        "pillow",
        "PIL",
        """
        import os
        from PIL import Image, ImageFile
        ImageFile.LOAD_TRUNCATED_IMAGES = True
        Image.effect_noise((64, 64), 50).save("a.jpg")
        os.truncate("a.jpg", os.path.getsize("a.jpg") - 200)
        def work(n): return Image.open("a.jpg").getpixel((n, n))
        """,
    ),
    case(
        "gymnasium",
        "gymnasium",
        """
        import gymnasium as gym
        class Hall(gym.Env):
            observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(2)
            def reset(self, seed=None, options=None): return seed, {}
        gym.register("Hall-v0", entry_point=Hall)
        def work(n): return type(gym.make("Hall-v0").unwrapped) is Hall
        """,
    ),
    case(
        "hdf5plugin",
        "hdf5plugin",
        """
        import h5py, hdf5plugin
        with h5py.File("a.h5", "w") as f: f.create_dataset("a", data=[7] * 4000, **hdf5plugin.Zstd())
        def work(n):
            with h5py.File("a.h5") as f: return int(f["a"][n])
        """,
    ),
    case(
        "faker",
        "faker",
        """
        from faker import Faker
        fake = Faker()
        def work(n):
            Faker.seed(n)
            return fake.uuid4()
        """,
    ),
    case(
        "astropy",
        "astropy",
        """
        import astropy.units as u
        u.set_enabled_equivalencies(u.spectral())
        def work(n): return str((n * u.nm).to("Hz"))
        """,
    ),
    case(
        "xarray",
        "xarray",
        """
        import xarray as xr
        xr.set_options(arithmetic_join="outer")
        def work(n): return xr.get_options()["arithmetic_join"]
        """,
    ),
    case(
        "django",
        "django",
        """
        import django
        from django.conf import settings
        from django.utils.formats import number_format
        settings.configure(USE_THOUSAND_SEPARATOR=True, LANGUAGE_CODE="de"); django.setup()
        def work(n): return number_format(n * 1234.5)
        """,
    ),
    case(
        "docutils",
        "docutils",
        """
        from docutils import core, nodes
        from docutils.parsers.rst import directives, roles, Directive
        class Hello(Directive):
            def run(self): return [nodes.paragraph(text="Hello")]
        directives.register_directive("hello", Hello)
        roles.register_generic_role("loud", nodes.strong)
        # A note follows the paragraph, but only when a process first looks the role up.
        def work(n): return core.publish_doctree([".. hello::", ":loud:`x`"][n - 1])[0].pformat()
        """,
    ),
    case(
        "polars",
        "polars",
        """
        import polars as pl
        pl.Config.set_float_precision(1); pl.Config.set_tbl_rows(2)
        def work(n): return str(pl.Series([n / 3] * 5))
        """,
    ),
    case(
        "freezegun",
        "freezegun",
        """
        import datetime, freezegun
        freezer = freezegun.freeze_time("2012-01-14"); freezer.start()
        def work(n): return str(datetime.datetime.now() + datetime.timedelta(n))
        """,
    ),
    case(
        "ruamel.yaml",
        "ruamel",
        """
        import io
        from ruamel.yaml import YAML
        yaml = YAML()
        @yaml.register_class
        class Box:
            def __init__(self, size): self.size = size
        def work(n):
            yaml.dump(Box(n), out := io.StringIO())
            return out.getvalue()
        """,
    ),
]


@pytest.mark.local("Its kernel is its own.")
@pytest.mark.parametrize("cell", CASES)
def test_workers_give_the_serial_answer_with_no_warning(new_kernel, cell):
    nb = new_kernel()
    nb.run(cell)
    replies = [nb.run("nbpar.map(work, [1, 2], workers=2, quiet=True)") for _ in range(2)]
    serial = nb.run("[work(1), work(2)]").value
    assert [(reply.value, reply.stderr) for reply in replies] == [(serial, "")] * 2


@pytest.mark.cluster_sample
@pytest.mark.once
def test_a_setting_and_a_patch_also_reach_a_cluster(nb):
    reply = nb.run(
        """
        import calendar, textwrap
        stock, K = textwrap.TextWrapper.fill, "mine"
        try:
            calendar.setfirstweekday(6)
            textwrap.TextWrapper.fill = lambda self, text: K
            got = nbpar.map(lambda _: (calendar.firstweekday(), textwrap.fill("a")), [0])
        finally:
            calendar.setfirstweekday(0)
            textwrap.TextWrapper.fill = stock
        got + nbpar.map(lambda _: (calendar.firstweekday(), textwrap.fill("a")), [0])
        """
    )
    assert (reply.result, reply.stderr) == ([(6, "mine"), (0, "a")], "")


@pytest.mark.libraries
@marks.needs("faker")
@pytest.mark.once
def test_a_librarys_generator_gives_each_call_other_numbers(nb):
    nb.run("from faker import Faker\nfake = Faker()")
    cell = "with nbpar.Executor(2) as pool: got = [pool.submit(lambda: fake.uuid4()) for _ in range(8)]"
    assert nb.eval(f"{cell}\nlen({{call.result() for call in got}})") == 8
    seeded = "nbpar.map(lambda _: fake.uuid4(), range(4), seed=0)"
    assert nb.eval(seeded) == nb.eval(seeded)


@pytest.mark.libraries
@marks.needs("polars")
@pytest.mark.once
def test_a_compiled_setting_that_a_run_changes_does_not_reach_the_next(new_kernel):
    nb = new_kernel()
    nb.run("import polars as pl\ndef third(_): return '0.333' in str(pl.Series([1 / 3]))")
    assert nb.eval("%%nbpar -n 2\npl.Config.set_float_precision(1)\nthird(0)") == [False] * 2
    assert nb.eval("nbpar.spawn(third, workers=2)") == [True] * 2


@pytest.mark.libraries
@marks.needs("loguru")
@pytest.mark.once
def test_a_log_file_that_cannot_travel_is_named(new_kernel):
    nb = new_kernel()
    nb.run("from loguru import logger\nlogger.add('run.log')")
    assert "`logger.add('run.log')`" in nb.run("nbpar.map(lambda n: logger.info(n), [0])").stderr


@pytest.mark.libraries
@marks.needs("accelerate")
@pytest.mark.once
def test_a_library_forgets_an_earlier_process_group(new_kernel):
    nb = new_kernel()
    nb.run(
        "from accelerate import Accelerator\ndef size(_, cpu): return Accelerator(cpu=cpu).num_processes"
    )
    nb.run("nbpar.spawn(size, args=(False,), workers=2, ddp=True)")
    assert nb.eval("nbpar.spawn(size, args=(True,), workers=2, ddp=True)") == [2, 2]
