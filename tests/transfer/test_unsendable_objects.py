"""These tests check the error for an object that cannot be sent, and `nbpar.per_worker`."""

import pytest


@pytest.mark.once
def test_the_route_to_an_unsendable_object_and_its_remedy(nb):
    nb.run(
        """
        import sqlite3, threading
        class Holder: pass
        dataset = Holder(); dataset.reader = Holder(); dataset.reader.parts = [1, {"k": Holder()}]
        def read(i): return dataset
        """
    )
    for culprit, text in (
        ("threading.Lock()", "is a thread.lock"),
        ("open('f', 'w+')", "is an open file"),
        ("open('f')", "is an open file"),
        ("sqlite3.connect(':memory:')", "is a sqlite3.Connection"),
    ):
        nb.run(f"dataset.reader.parts[1]['k']._h = {culprit}")
        message = nb.fail("nbpar.map(read, [0])", "TransferError").message
        assert message.startswith("`dataset` cannot be sent to the workers.")
        assert f"dataset.reader.parts[1]['k']._h {text}" in message
        assert "nbpar.per_worker" in message


@pytest.mark.once
@pytest.mark.parametrize(
    ("use", "remedy"), [("exit()", "in place of exit()"), ("log.write('a')", "a file of its own")]
)
def test_the_remedy_fits_what_could_not_be_sent(nb, use, remedy):
    cell = f"with open('log', 'w') as log: nbpar.map(lambda _: {use}, [1])"
    assert remedy in nb.fail(cell, "TransferError").message


def test_per_worker_opens_once_in_each_process(nb):
    nb.run(
        """
        import sqlite3
        def connect():
            with open("opened", "a") as log: print(os.getpid(), file=log)
            return sqlite3.connect(path)
        path = "a.db"
        db = nbpar.per_worker(connect)
        with db: db.execute("create table t as select 7")
        query = lambda _: db.execute("select count(*) from sqlite_master").fetchone()[0]
        """
    )
    for _ in range(2):
        assert nb.eval("nbpar.spawn(query) + nbpar.map(query, range(20))") == [1] * 22
    opened = nb.eval("open('opened').read().split()")
    assert len(opened) == len(set(opened)) == 3
    assert nb.eval("path = 'empty.db'\nnbpar.spawn(query)") == [0, 0]


@pytest.mark.once
def test_per_worker_as_an_attribute_that_refers_to_its_owner(nb):
    nb.run(
        """
        class Lines:
            def __init__(self):
                self.n = 3
                self.rows = nbpar.per_worker(lambda: [os.getpid()] * self.n)
            def __len__(self): return len(self.rows)
            def __getitem__(self, i): return self.rows[i] == os.getpid()
        """
    )
    assert nb.eval("nbpar.map(bool, Lines())") == [True] * 3


@pytest.mark.once
def test_what_was_written_to_a_per_worker_file_is_there_after_the_run(nb):
    nb.run(
        "log = nbpar.per_worker(lambda: open(f'{os.getpid()}.txt', 'a'))\nnbpar.map(lambda i: log.write(i), 'abcdef')"
    )
    assert nb.eval("sorted(''.join(open(name).read() for name in os.listdir()))") == list("abcdef")
