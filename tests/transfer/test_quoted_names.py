"""These tests check which variables are sent because a string names them."""

import textwrap

import numpy as np
import pytest
from support import marks

from nbpar.transfer.sender import Sender

pytestmark = pytest.mark.once

NOTEBOOK = """
import json as js
sales, costs, price = large(), large(), large()
limit, file = 3, "sales"
def scale(x): return x
class Model:
    def __call__(self): pass
model = Model()
"""


def sent_for(body, items=(), **variables):
    """Return the names that are sent with a function, apart from those that its code reads."""
    namespace = {"__name__": "__main__", "large": lambda: np.zeros(100_000), **variables}
    exec(f"{NOTEBOOK}\ndef work(item):\n{textwrap.indent(body, '  ')}", namespace)
    sender = Sender(namespace, None)
    sender.define(namespace["work"])
    sender.pack(list(items), "the item")
    return " ".join(sorted(sender.names_sent() - {"work", *variables}))


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ("run(f'select price from sales where k = {item}')", "sales"),
        ("run(f'SELECT {item} FROM sales s, \"costs\" c ORDER BY 1, price')", "costs sales"),
        (
            "print(run('with t as (select * from sales) from t join costs using (k)'))",
            "costs sales",
        ),
        ("run('-- all of price\\nfrom sales limit 1')", "sales"),
        ("run('select a, b from sales')", "sales"),
        ("run('select count(*) as n from sales')", "sales"),
        ("for table in ('sales', 'costs'): run('select * from ' + table)", "costs sales"),
        ("db.table('sales')", "sales"),
        ("fit('y ~ js.loads(a) + scale(price) + C(model) + (1 | g)')", "js price scale"),
        ("item.query('price > @limit and costs < 1')", "limit"),
        ("ne.evaluate('sales/costs')", "costs sales"),
        ("text = 'where(price > 0, sales, 0)'\nne.evaluate(text)", "price sales"),
        ("design('js.loads(a) + limit')", "js limit"),
        ("print('costs'); globals()['sales']", "sales"),
        ("'select * from sales'", ""),
        ("print('select * from sales'); raise ValueError(f'{item} ~ price')", ""),
        ("model_.eval(); note('the sales and the costs of js')", ""),
        ("note('Select the best rows from sales'); note('from sales to costs')", ""),
        ("note('took ~ 5 s for sales'); open('~/sales/costs.csv'); open('sales.csv')", ""),
        (
            "net.evaluate(item); open('sales/costs.csv'); item['price * sales']; item.sum('price')",
            "",
        ),
        ("plt.xlabel('scale(price)'); note('price (usd)'); note('scale(sales)')", ""),
        ("net.evaluate(item); load(f'{item}/sales/*.csv', f'{item}/price/x', 'ftp://costs')", ""),
        ("note(f'sales ~{item}s'); column = 'price'", ""),
        ("item.query('a > 1'); note('me@sales')", ""),
    ],
)
def test_a_string_in_the_code_brings_only_what_it_may_use(body, names):
    assert sent_for(body) == names


def test_strings_in_variables_and_items_count():
    assert sent_for("run(QUERY)", QUERY="select * from sales") == "sales"
    assert sent_for("run(QUERIES[item])", QUERIES={"a": ["select * from costs"]}) == "costs"
    assert sent_for("fit(item)", ["y ~ a"] * 500 + ["y ~ scale(a)"]) == "scale"
    assert sent_for("run(f'select * from {item}')", ["sales", "limit"]) == "sales"
    assert sent_for("fit(f'y ~ {item}')", ["a", "scale(a)"]) == "scale"
    assert sent_for("len(item)", ["sales", "the costs", "sales/costs", "price.csv"]) == ""


LOOKUP = """
import sys, threading
from nbpar.mp.pool import Pool
def fit(formula):
    scope = sys._getframe(1).f_globals
    return getattr(sys.modules["builtins"], "eval")(formula.partition("~")[2], scope)
weights, offset, lock = [1, 2], 10, threading.Lock()
def double(x): return 2 * x
items = ["y ~ double(weights[1])", "y ~ offset"]
def work(formula): return fit(formula) + fit("y ~ 0 and lock")
"""


@pytest.mark.parametrize(
    "cell",
    [
        "got = nbpar.map(work, iter(items))",
        "with Pool(2) as pool: got = pool.map(work, items)",
        "%%nbpar --out got\ngot = work(items[rank])",
        "%%nbpar --loop\ngot = []\nfor item in items:\n    got.append(work(item))",
    ],
)
def test_a_library_finds_the_names_in_its_callers_globals(nb, cell):
    nb.run(LOOKUP)
    reply = nb.run(cell)
    assert (nb.eval("got"), "Warning" in reply.stderr) == ([4, 10], False)


def test_a_library_finds_the_names_in_the_locals_of_a_calling_frame(nb):
    nb.run(
        """
    import inspect, numpy as np
    sales = np.ones(3)
    def sql(query):
        name, scopes = query.split()[-1], [call.frame.f_locals for call in inspect.stack(0)]
        return next(len(scope[name]) for scope in scopes if name in scope)
    """
    )
    assert nb.eval("nbpar.map(lambda _: sql('select count(*) from sales'), [0])") == [3]


@pytest.mark.libraries
@marks.needs("duckdb")
@marks.pandas
def test_duckdb_finds_a_large_frame_in_a_loop(nb):
    nb.run("import duckdb, pandas as pd\nsales = pd.DataFrame({'v': range(1_000_000)})")
    nb.run(
        "%%nbpar --loop\ngot = []\nfor k in (2, 3):\n"
        "    got.append(duckdb.sql(f'select count(*) from sales where v < {k}').fetchall()[0][0])"
    )
    assert nb.eval("got") == [2, 3]


@pytest.mark.libraries
@marks.needs("statsmodels")
@marks.pandas
def test_statsmodels_finds_a_module_that_only_an_item_names(nb):
    nb.run(
        """
    import numpy as np, pandas as pd, statsmodels.formula.api as smf
    data = pd.DataFrame({"y": [1.0, 3, 2, 5, 4], "a": [-1.0, 2, -3, 4, 7]})
    def work(formula): return round(float(smf.ols(formula, data).fit().rsquared), 9)
    items = ["y ~ a", "y ~ np.abs(a)"]
    """
    )
    assert nb.eval("nbpar.map(work, items)") == nb.eval("list(map(work, items))")
