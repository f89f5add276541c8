"""The worker's loop."""

from __future__ import annotations

import builtins
import contextlib
import gc
import os
import pickle
import sys
import threading
import time
from types import ModuleType
from typing import Any

from nbpar import system
from nbpar.errors import warn
from nbpar.runtime import handles
from nbpar.runtime.common import protocol, shard_check
from nbpar.runtime.common.hooks import ON_IMPORT
from nbpar.runtime.common.import_hook import ImportHook
from nbpar.runtime.common.protocol import Kind, Message, Report, Stage
from nbpar.runtime.common.status_page import SHOWN, STAGE, StatusPage
from nbpar.runtime.pool.local import POOL
from nbpar.runtime.run import kept
from nbpar.runtime.sync import library_settings, staleness
from nbpar.runtime.sync.process_state import ProcessState, ProcessStateApplier
from nbpar.transfer.payload import Payload, live_mappings
from nbpar.transfer.reducers import rng
from nbpar.watch import budget

from . import forwarding
from .line_tracker import LineTracker
from .worker_run import WorkerRun, is_forked_copy, mark_forked

#: By module: what a worker does to it, as soon as it is imported.
PATCHES = forwarding.PATCHES | budget.PATCHES | ON_IMPORT


class _Worker:
    def __init__(self, channel: system.Channel, page: memoryview) -> None:
        self.channel = channel
        self.lock = threading.RLock()
        self.status = StatusPage(page)
        self.worker_run: WorkerRun | None = None
        self.main = sys.modules["__main__"] = ModuleType("__main__")
        self.adopter = ProcessStateApplier()
        self.line_tracker = LineTracker(self.status)
        self.modules_seen = len(sys.modules)
        watched = {*library_settings.LIBRARIES, *rng.LIBRARIES, *PATCHES}
        self.hook = ImportHook(watched, self.imported)
        forwarding.install(self.forward)
        budget.guard_os()
        for name in PATCHES.keys() & sys.modules.keys():
            PATCHES[name](sys.modules[name])
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=mark_forked)

    def serve(self) -> None:
        reply = Message(Kind.HELLO)
        handlers = {Kind.BEGIN: self.begin, Kind.CHUNK: self.chunk, Kind.END: self.end}
        while True:
            forwarding.flush()
            self.status.fields[STAGE] = Stage.IDLE
            with self.lock:
                protocol.send(self.channel, reply)
            # Only what torch shared by name must last until the notebook has attached to it.
            held = [payload.keep for payload in reply.payloads]
            ended = reply.kind == Kind.ENDED
            del reply
            if ended and live_mappings():
                gc.collect()  # A cycle is holding a segment that the notebook may want to free.
            message = protocol.receive(self.channel)
            del held
            reply = handlers[Kind(message.kind)](message)
            del message

    def begin(self, message: Message) -> Message:
        self.status.fields[STAGE] = Stage.LOADING
        self.status.seen.write(0, None)
        self.line_tracker.active.set()
        namespace = vars(self.main)
        namespace.update(vars(ModuleType("__main__")), __builtins__=builtins)
        worker_run = self.worker_run = WorkerRun(message.body, namespace, self.status)
        budget.adopt(worker_run.begin.budget, self.line_tracker)
        try:
            context: ProcessState = pickle.loads(worker_run.begin.context)
            forwarding.begin_run(root_logs=context.root_logs)
            self.hook.follow(context.locations)
            self.adopter.apply(context, worker_run.begin.threads)
            worker_run.load(message.payloads[0])
        except BaseException as error:
            payloads: list[Payload] = []
            return Message(
                Kind.REFUSED, worker_run.describe(-1, Stage.LOADING, error, payloads), payloads
            )
        return Message(Kind.READY)

    def chunk(self, message: Message) -> Message:
        assert self.worker_run
        return self.worker_run.run(message.body, message.payloads)

    def end(self, _: Message) -> Message:
        assert self.worker_run
        self.status.fields[STAGE] = Stage.RETURNING
        findings, items_changed = self.worker_run.findings(), bool(self.worker_run.items_changed)
        shards, shard_check.seen = shard_check.seen, {}
        try:
            handles.flush_all()
        except Exception as error:
            warn(f"A per_worker handle could not be flushed: {error!r}")
        self.worker_run.close()
        self.worker_run = None
        if POOL.is_running() and not kept.keeps_anything():
            gc.collect()  # lets a dropped DataLoader end its workers itself
            POOL.shutdown(final=True)  # what the run started in this worker ends with it
        self.line_tracker.active.clear()
        stamps = staleness.users_stamps() if len(sys.modules) != self.modules_seen else None
        self.modules_seen = len(sys.modules)
        system.leave_folder()
        return Message(Kind.ENDED, Report(*findings, shards, items_changed, stamps))

    def imported(self, name: str) -> None:
        if name in PATCHES:
            PATCHES[name](sys.modules[name])
        if name in library_settings.LIBRARIES:
            self.adopter.set_up(name)
        if name in rng.LIBRARIES and self.worker_run:
            self.worker_run.seeder.seed_library(name)

    def forward(self, kind: Kind, body: Any) -> None:
        """Send a display, log or warning, and hold later output back until it is shown."""
        if is_forked_copy:
            text = (
                body[0]["text/plain"]
                if kind == Kind.DISPLAY
                else body["msg"]
                if kind == Kind.LOG
                else body[0]
            )
            print(text, file=sys.stderr)
            return
        with self.lock:
            if self.worker_run is None:
                return
            shown, patience = self.status.fields[SHOWN], time.monotonic() + 0.25
            protocol.send(self.channel, Message(kind, body))
            while (
                kind == Kind.DISPLAY
                and self.status.fields[SHOWN] == shown
                and time.monotonic() < patience
            ):
                time.sleep(0.001)


def prepare() -> None:
    """In the template, where it is done once. In each worker it would copy megabytes of pages."""
    for name in ON_IMPORT.keys() & sys.modules.keys():
        ON_IMPORT[name](sys.modules[name])


def main(channel: system.Channel, page: memoryview) -> None:
    with contextlib.suppress(EOFError):
        _Worker(channel, page).serve()
