"""These tests give `nbpar.map` to libraries that take a parallel map."""

import pytest
from support import marks

pytestmark = [pytest.mark.libraries, pytest.mark.once]


@marks.needs("scipy")
def test_scipy_takes_it_as_workers(nb):
    reply = nb.run("""
        import numpy as np
        from scipy import optimize
        centre = np.array([0.5, -1.0])
        def cost(x, scale): return scale * ((x - centre) ** 2).sum()
        def found(workers):
            box, options = [(-2, 2)] * 2, dict(args=(3,), workers=workers)
            evolved = optimize.differential_evolution(cost, box, seed=0, maxiter=5, updating="deferred", polish=False, **options)
            return evolved.x.tolist(), optimize.brute(cost, box, Ns=9, finish=None, **options).tolist()
        found(nbpar.map), found(map)
    """)
    parallel, serial = reply.result
    assert (parallel, parallel[1], reply.stderr) == (serial, [0.5, -1.0], "")


@marks.needs("emcee")
def test_emcee_takes_nbpar_as_its_pool(nb):
    reply = nb.run("""
        import emcee, numpy as np
        def log_probability(x, width): return -(x @ x) / width, os.getpid()
        def sample(pool):
            np.random.seed(0)
            sampler = emcee.EnsembleSampler(8, 2, log_probability, args=(2,), pool=pool)
            sampler.run_mcmc(np.random.randn(8, 2), 10)
            return sampler
        parallel, serial = sample(nbpar), sample(None)
        np.array_equal(parallel.get_chain(), serial.get_chain()), os.getpid() in parallel.get_blobs()
    """)
    assert (reply.result, reply.stderr) == ((True, False), "")


@marks.needs("optuna")
def test_optunas_trials_run_in_rounds(nb):
    reply = nb.run("""
        import optuna
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        space = {"x": optuna.distributions.FloatDistribution(-4, 4)}
        def objective(params): return (params["x"] - 1) ** 2
        def search(map):
            study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
            for _ in range(4):
                trials = [study.ask(space) for _ in range(4)]
                for trial, value in zip(trials, map(objective, [trial.params for trial in trials])):
                    study.tell(trial, value)
            return [trial.value for trial in study.trials]
        search(nbpar.map), search(map)
    """)
    parallel, serial = reply.result
    assert (parallel, len(parallel), reply.stderr) == (serial, 16, "")
