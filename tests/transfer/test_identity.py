"""These tests check that an object which compares by identity stays one object across a run."""

import pytest
from support import marks

pytestmark = pytest.mark.once

TOWNS = """
from nbpar.mp.pool import Pool
class Town:
    def __init__(self, name=None):
        self.name, self.tags = name, {"old", "small", "wet", "far"}
    def is_closed(self):
        return self in closed
towns = [Town() for _ in range(6)]
closed = {towns[1], towns[3]}

def on_pool(f, items):
    with Pool(2) as pool:
        pool.map(f, items, 1)  # The workers keep their globals from this first map.
        return pool.map(f, items, 1)
def submitted(f, items):
    with nbpar.Executor(2) as executor:
        return [executor.submit(f, item).result() for item in items]
def on_executor(f, items):
    with nbpar.Executor(2) as executor:
        return list(executor.map(f, iter(items)))
def from_generator(f, items):
    return list(nbpar.imap(f, (item for item in items)))
"""
FORMS = ["nbpar.map", "from_generator", "on_pool", "submitted", marks.full("on_executor")]


@pytest.mark.parametrize("form", FORMS)
def test_an_item_is_the_object_in_a_variable_and_comes_back_as_it(nb, form):
    nb.run(TOWNS)
    nb.run("def work(t): return t in closed, towns.index(t), t, towns[0]")
    reply = nb.run(f"{form}(work, towns) == [work(t) for t in towns]")
    assert (reply.result, "Warning" in reply.stderr) == (True, False)


@pytest.mark.parametrize("form", ["nbpar.map", "on_pool"])
def test_an_item_is_the_object_in_a_variable_that_only_its_class_reads(nb, form):
    nb.run(TOWNS)
    got = nb.eval(f"{form}(lambda pair: pair[0].is_closed(), [(t, 1) for t in towns])")
    assert got == [False, True, False, True, False, False]


@pytest.mark.parametrize("form", ["nbpar.map", "on_pool"])
def test_a_changed_object_comes_back_as_a_copy_that_holds_the_unchanged_ones(nb, form):
    nb.run(
        f"""{TOWNS}
class Trip:
    def __init__(self, town): self.stops, self.log = [town], [[1]]
class Plan:
    def __init__(self, trip): self.trip = trip
plans = [Plan(Trip(town)) for town in towns[:2]]
def work(plan):
    plan.trip.log[0][0] = 1.0
    return plan
got = {form}(work, plans)
"""
    )
    assert nb.eval("[repr(p.trip.log) for p in plans + got]") == ["[[1]]"] * 2 + ["[[1.0]]"] * 2
    assert nb.eval("[p.trip.stops[0] for p in got] == towns[:2]")


def test_objects_in_a_cycle_are_all_copies_or_all_the_notebooks(nb):
    nb.run(
        """
    class Node: pass
    a, b = Node(), Node()
    a.peers, b.peers = {b}, {a}
    def visit(node):
        next(iter(node.peers)).seen = True
        return node
    [same], [copy] = nbpar.map(lambda node: node, [a]), nbpar.map(visit, [a])
    [peer] = copy.peers
    """
    )
    got = nb.eval("same is a, copy is a, peer.seen, peer.peers == {copy}, hasattr(b, 'seen')")
    assert got == (True, False, True, True, False)


def test_a_changed_objects_setstate_never_gets_the_notebooks_objects(nb):
    nb.run(
        """
    class Child:
        def __getstate__(self): return {"size": 1}
    class Parent:
        def __setstate__(self, state):
            vars(self).update(state)
            self.child.parent = self
    parent = Parent()
    parent.child = Child()
    parent.child.parent = parent
    [copy] = nbpar.map(lambda p: setattr(p, "done", True) or p, [parent])
    """
    )
    assert nb.eval("parent.child.parent is parent, copy.child.parent is copy") == (True, True)


def test_a_write_to_an_objects_array_counts_as_a_change(nb):
    nb.run(
        """
    import numpy as np
    class Grid:
        def __init__(self): self.cells = np.zeros((300, 300))[:, 1]
    grids = [Grid(), Grid()]
    def work(grid, value):
        grid.cells[-1] = value
        return grid
    got = nbpar.map(work, grids, [0, 5])
    """
    )
    found = nb.eval("got[0] is grids[0], float(got[1].cells[-1]), float(grids[1].cells[-1])")
    assert found == (True, 5, 0)


@pytest.mark.parametrize("form", ["nbpar.map", "nbpar.Executor(2).map"])
def test_a_captured_object_that_a_generator_changes_arrives_as_it_was_yielded(nb, form):
    nb.run(
        """
    class Box: pass
    config = Box()
    config.inner = Box()
    def configs():
        for config.inner.rate in range(4):
            yield config
    """
    )
    assert nb.eval(f"list({form}(lambda c: config and c.inner.rate, configs()))") == [0, 1, 2, 3]


def test_ranks_return_the_notebooks_objects(nb):
    nb.run(f"{TOWNS}\nmany = [Town(n) for n in range(500)]")
    assert nb.eval("nbpar.spawn(lambda rank, ts: ts[rank], args=(towns,)) == towns[:2]")
    nb.run("%%nbpar --out best\nbest = many[400 + rank]")
    assert nb.eval("best == many[400:402]")


def test_every_item_of_a_long_map_comes_back_as_itself_unless_it_changed(nb):
    nb.run(
        """
    class Point:
        def __init__(self, x): self.x = x
    points = [Point(x) for x in range(5000)]
    def work(point):
        if point.x % 1000 == 0:
            point.x = float(point.x)
        return point
    pairs = zip(points, nbpar.map(work, points))
    """
    )
    found = nb.eval("[repr((old.x, new.x)) for old, new in pairs if old is not new]")
    assert found == [repr((x, float(x))) for x in range(0, 5000, 1000)]


def test_a_pools_worker_keeps_what_it_set_in_an_object_that_is_also_an_item(nb):
    nb.run(
        f"""{TOWNS}
def start(): towns[0].name = "set up"
with Pool(1, start) as pool:
    got = [pool.apply(lambda t: (towns[0].name, t in closed), (t,)) for t in towns[:2] * 2]
"""
    )
    assert nb.eval("got") == [("set up", False), ("set up", True)] * 2


def test_an_endless_map_lets_go_of_the_items_that_are_done(nb):
    nb.run(
        """
    import weakref
    class Town: pass
    alive = weakref.WeakSet()
    def towns():
        while True:
            alive.add(town := Town())
            yield town
    results = nbpar.imap(lambda town: town, towns())
    first = weakref.ref(next(results))
    last = [town for _, town in zip(range(3000), results)][-1]
    found = first() is None, last in alive
    results.close()
    """
    )
    assert nb.eval("found") == (True, True)
