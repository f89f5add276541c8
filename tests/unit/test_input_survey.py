"""These tests check what is concluded about an iterator without reading it."""

import contextlib
import itertools  # noqa: F401  # The tables name it.
import os
import queue
import random
import socket
import sqlite3
import threading
import time

import pytest

from nbpar.runtime.run import input_survey

DATA, TODO, READY, LOCAL = [1, 2, 3], queue.Queue(), threading.Event(), threading.local()


def double(x):
    return 2 * x


def slowly(source):
    for item in source:
        time.sleep(0.1)
        yield item


def with_data(count):
    for n in range(count):
        yield n, DATA


def repeatedly(count):
    while True:
        for n in range(count):
            yield n, DATA
        DATA.reverse()


def begun(generator):
    next(generator)
    return generator


def imports_a_library():
    import sklearn

    yield TODO.get(), sklearn


class Inbox:
    def __iter__(self):
        return self

    def __next__(self):
        return TODO.get()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("zip(DATA, itertools.repeat(DATA))", True),
        ("enumerate({1: 2}.items())", True),
        ("itertools.islice(itertools.cycle('ab'), 5)", True),
        ("itertools.product(DATA, DATA)", True),
        ("((i, DATA) for i in range(3))", True),
        ("({'a': a, 'b': b} for a, b in zip(DATA, DATA))", True),
        ("begun(with_data(3))", True),
        ("begun(i for i in DATA)", True),
        ("with_data(3)", False),
        ("begun(repeatedly(3))", False),
        ("begun(i for i in map(double, DATA))", False),
        ("(double(i) for i in DATA)", False),
        ("(DATA[i] for i in range(3))", False),
        ("(i for i in slowly(DATA))", False),
        ("(j for i in [slowly(DATA)] for j in i)", False),
        ("zip(DATA, slowly(DATA))", False),
        ("enumerate(Inbox())", False),
        ("map(double, DATA)", False),
    ],
)
def test_only_plain_iterators_run_no_code(source, expected):
    assert input_survey.runs_no_code(eval(source)) is expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("slowly(DATA)", True),
        ("iter(TODO.get, None)", True),
        ("zip(DATA, Inbox())", True),
        ("(i for i in DATA if READY.wait())", True),
        ("map(double, pipe)", True),
        ("iter(lambda: os.read(0, 1), b'')", True),
        ("iter(sock.makefile())", True),
        ("(double(i) for i in DATA)", False),
        ("map(double, file)", False),
        ("db.execute('select 1')", False),
        ("slowly(db.execute('select 1'))", False),
        ("slowly(file)", False),
        ("(random.random() for i in slowly(DATA))", False),
        ("(rng.uniform(0, 1) for i in iter(TODO.get, None))", False),
        ("(lock for i in slowly(DATA))", False),
        ("(pytest.approx(i) for i in slowly(DATA))", False),
        ("(pytest.approx(i) for i in iter(TODO.get, None))", True),
        ("imports_a_library()", False),
        ("(LOCAL.x for i in slowly(DATA))", False),
    ],
)
def test_an_input_gets_a_thread_if_it_may_wait_and_can_move(source, expected):
    reader, writer = os.pipe()
    with (
        open(reader) as pipe,
        open(writer, "w"),
        open(__file__) as file,
        socket.socket() as sock,
        contextlib.closing(sqlite3.connect(":memory:")) as db,
    ):
        names = globals() | {"rng": random.Random(), "lock": threading.RLock()}
        names |= {"pipe": pipe, "file": file, "sock": sock, "db": db}
        assert (
            input_survey.needs_own_thread(eval(compile(source, __file__, "eval"), names))
            is expected
        )


def test_a_progress_bar_runs_no_code_but_that_of_its_source():
    tqdm = pytest.importorskip("tqdm").tqdm
    assert input_survey.runs_no_code(iter(tqdm(DATA, disable=True)))
    assert not input_survey.runs_no_code(iter(tqdm(slowly(DATA), disable=True)))
