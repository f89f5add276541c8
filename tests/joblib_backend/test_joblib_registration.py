"""These tests check when joblib has nbpar's backend, and when that is its default."""

import pytest
from support import marks

pytestmark = [marks.needs("joblib"), pytest.mark.once]
DEFAULT = "type(joblib.parallel.get_active_backend()[0]).__name__"


@pytest.mark.parametrize(
    "imports",
    [
        "import nbpar; assert 'joblib' not in sys.modules; nbpar.install(); import joblib",
        marks.full("import joblib, nbpar; nbpar.install()"),
    ],
)
def test_either_order_of_imports_works_and_uninstall_restores_joblib(script, imports):
    done = script(f"""
        import sys
        {imports}
        print({DEFAULT})
        nbpar.uninstall()
        print({DEFAULT}, "nbpar" in vars(joblib.parallel).values())
        with joblib.parallel_config(backend="nbpar"):
            print({DEFAULT})
        joblib.register_parallel_backend("own", joblib.parallel.ThreadingBackend, make_default=True)
        nbpar.install()
        print({DEFAULT})
    """)
    expected = ["NbparBackend", "LokyBackend", "False", "NbparBackend", "ThreadingBackend"]
    assert (done.stdout.split(), done.stderr) == (expected, "")


@pytest.mark.full
def test_a_script_exits_with_an_unfinished_generator(script):
    done = script("""
        import time, joblib, nbpar
        parallel = joblib.Parallel(2, backend="nbpar", return_as="generator")
        results = parallel(joblib.delayed(time.sleep)(seconds) for seconds in (0, 600, 600))
        print(next(results))
    """)
    assert (done.returncode, done.stdout) == (0, "None\n")
    assert "Traceback" not in done.stderr
