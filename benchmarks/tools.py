"""This module holds the code that sets up nbpar and each peer, as its documentation advises.

Each defines `pmap(fn, items, *data)`, which returns `[fn(item, *data) for item in items]` from
4 workers, and `close()`. Tools that do not size chunks themselves get 64 chunks, made by hand.
"""

from __future__ import annotations

TOOLS = {
    "nbpar": """
        %load_ext nbpar
        import nbpar
        def pmap(fn, items, *data):
            return nbpar.map((lambda item: fn(item, *data)) if data else fn, items, workers=WORKERS)
        close = nbpar.shutdown
        """,
    # An array among the arguments is memory-mapped.
    "joblib": """
        from joblib import Parallel, delayed
        def pmap(fn, items, *data):
            return Parallel(n_jobs=4)(delayed(fn)(item, *data) for item in items)
        def close(): pass
        """,
    "loky": """
        from itertools import repeat
        from loky import get_reusable_executor
        def pmap(fn, items, *data):
            pool, chunk = get_reusable_executor(WORKERS, timeout=300), max(1, len(items) // 64)
            return list(pool.map(fn, items, *map(repeat, data), chunksize=chunk))
        def close(): get_reusable_executor(WORKERS, timeout=300).shutdown()
        """,
    "multiprocess": """
        import dill, multiprocess
        dill.settings["recurse"] = True  # or a spawned worker lacks the function's globals
        pool = multiprocess.get_context("spawn").Pool(4)
        def pmap(fn, items, *data):
            return pool.starmap(fn, [(item, *data) for item in items]) if data else pool.map(fn, items)
        close = pool.terminate
        """,
    "ipyparallel": """
        import ipyparallel
        cluster = ipyparallel.Cluster(n=4, log_level=40, controller_ip="127.0.0.1")
        view = cluster.start_and_connect_sync(activate=False)[:]
        view.use_cloudpickle().get()
        def pmap(fn, items, *data):
            if not data:
                return view.map_sync(fn, items)
            view.push({"pushed": data[0]}, block=True)
            results = view.map_sync(fn, items, [ipyparallel.Reference("pushed")] * len(items))
            view.execute("del pushed", block=True)
            return results
        close = cluster.stop_cluster_sync
        """,
    "dask": """
        from collections import deque
        from distributed import Client
        client = Client(n_workers=4, threads_per_worker=1, memory_limit=0, host="127.0.0.1",
                        dashboard_address=None, worker_dashboard_address=None)
        def pmap(fn, items, *data):
            sent = client.scatter(list(data), broadcast=True, hash=False) if data else ()
            step = max(1, len(items) // 64)
            kind = deque if step > 1000 else list  # Dask serialises a list's items one by one.
            each = lambda part, *data: kind(fn(item, *data) for item in part)
            parts = [client.submit(each, items[at : at + step], *sent, pure=False)
                     for at in range(0, len(items), step)]
            return [result for part in client.gather(parts) for result in part]
        close = client.shutdown
        """,
    # The last two fork the kernel, and so inherit its data; they must fork again to see new data
    # or functions. A fork hangs in torch's thread pool unless it keeps to one thread.
    "mpire": """
        import sys, mpire
        def one_thread(*_):
            if "torch" in sys.modules: sys.modules["torch"].set_num_threads(1)
        pool, known = mpire.WorkerPool(4, keep_alive=True), None
        def pmap(fn, items, *data):
            global known
            if data:
                with mpire.WorkerPool(4, shared_objects=data) as once:
                    return once.map(lambda data, item: fn(item, *data), items, worker_init=one_thread)
            if fn is not known:
                pool.stop_and_join()
                known = fn
            return pool.map(fn, items, worker_init=one_thread)
        close = pool.stop_and_join
        """,
    "fork": """
        import multiprocessing, sys
        pool, known = None, None
        def one_thread():
            if "torch" in sys.modules: sys.modules["torch"].set_num_threads(1)
        def inherited(item): return known[0](item, *known[1])
        def pmap(fn, items, *data):
            global pool, known
            if data or known != (fn, ()):
                close()
                known = fn, data
                pool = multiprocessing.get_context("fork").Pool(4, one_thread)
            return pool.map(inherited, items)
        def close():
            global pool, known
            if pool: pool.terminate()
            pool = known = None
        """,
}
FORKING = ("mpire", "fork")
SPAWNING = tuple(name for name in TOOLS if name not in ("nbpar", *FORKING))
PEERS = SPAWNING + FORKING

# This is no peer. It is two bare processes that know each item's cost, and so halve the work.
TOOLS["ceiling"] = """
    import multiprocessing
    def half(fn, items): return [fn(item) for item in items]
    pool = known = None
    def pmap(fn, items):
        global pool, known
        if fn is not known:
            close()
            pool, known = multiprocessing.get_context("fork").Pool(2), fn
        halves = sorted(items)[::2], sorted(items)[1::2]
        first, second = pool.starmap(half, [(fn, part) for part in halves], 1)
        return list(map(dict(zip(halves[0] + halves[1], first + second)).get, items))
    def close():
        if pool: pool.terminate()
    """
