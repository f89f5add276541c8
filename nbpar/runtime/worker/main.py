"""This is a worker's main loop. It waits for a message from the kernel, acts, and replies."""

import builtins
import contextlib
import faulthandler
import gc
import pickle
import sys
import threading
import time
from types import ModuleType
from typing import Any, NoReturn, cast

from nbpar import system
from nbpar.errors import warn
from nbpar.runtime import handles
from nbpar.runtime.common import protocol
from nbpar.runtime.common.at_import import ON_IMPORT
from nbpar.runtime.common.import_hook import ImportHook
from nbpar.runtime.common.protocol import Begin, ChunkHeader, Kind, Message
from nbpar.runtime.common.state import STATE
from nbpar.runtime.common.status_page import Stage, StatusPage
from nbpar.runtime.held.worker_store import HeldValues
from nbpar.runtime.sync import staleness, thread_limits, upgrades
from nbpar.runtime.sync.libraries import known
from nbpar.runtime.sync.process_state import ProcessState
from nbpar.system.ending import WAITING_AT
from nbpar.transfer.payload import Payload
from nbpar.transfer.reducers import rng
from nbpar.watch import budget
from . import forwarding
from .exiting import ExitHandlers
from .idle_work import IdleWork
from .line_tracker import LineTracker
from .main_module import MainModule
from .preparation import Preparation
from .shrinking import Shrinker
from .worker_run import WorkerRun, mark_forked

#: By module name, what a worker does to that module as soon as it is imported.
PATCHES = forwarding.PATCHES | budget.PATCHES | ON_IMPORT
#: A worker waits at most this many seconds for the kernel to show a display.
_DISPLAY_WAIT = 0.25


class _Worker:
    def __init__(self, channel: system.Channel, page: memoryview) -> None:
        self.channel, self.page = channel, page
        self.send_lock = threading.RLock()
        #: Only the thread that holds this may wait for a message.
        self.receive_lock = threading.RLock()
        self.status = StatusPage.over(page)
        self.run: WorkerRun | None = None
        self.main = sys.modules["__main__"] = MainModule()
        self.preparation = Preparation()
        self.exit_handlers = ExitHandlers(vars(self.main))
        self.shrinker = Shrinker()
        self.held = HeldValues()
        self.line_tracker = LineTracker(self.status)
        self.modules_seen = 0
        self.idle_work = IdleWork(channel, self.status, self.preparation, self.held, self.shrinker)
        watched = {*known.LIBRARIES, *rng.LIBRARIES, *thread_limits.LIBRARIES, *PATCHES}
        self.import_hook = ImportHook(watched, self.on_import, self.preparation.importing)
        STATE.send_output, STATE.ask_kernel = self.send_output, self.ask_kernel
        faulthandler.enable(2)
        budget.guard_os()
        for name in PATCHES.keys() & sys.modules.keys():
            PATCHES[name](sys.modules[name])
        system.after_fork(mark_forked)

    def serve(self) -> None:
        reply = Message(Kind.HELLO)
        while True:
            forwarding.flush()
            self.status.stage = Stage.IDLE
            # A worker that has run nothing has nothing to save, and is quicker to kill.
            self.page[WAITING_AT] = reply.kind != Kind.HELLO
            with self.receive_lock:
                with self.send_lock:
                    protocol.send(self.channel, reply)
                # What torch shared by name must stay alive until the kernel has attached to it.
                held = [payload.keep for payload in reply.payloads]
                ended = self.run is None and reply.kind != Kind.HELLO
                del reply
                if ended:
                    self.idle_work.tidy_up()
                message = self.next_request()
            self.page[WAITING_AT] = False
            del held
            reply = self.handle(message)
            del message

    def next_request(self) -> Message:
        while True:
            if self.run is None:
                self.idle_work.import_ahead(has_worked=bool(self.modules_seen))
            if (message := protocol.receive(self.channel)).kind != Kind.NOTICE:
                return message
            self.idle_work.take(message.body)

    def handle(self, message: Message) -> Message:
        if message.kind == Kind.BEGIN:
            return self.begin(message.body, message.payloads[0])
        if message.kind == Kind.CHUNK:
            return self.run_chunk(message.body, cast(list[Payload], message.payloads))
        assert self.run
        if message.kind == Kind.QUESTION:
            return self.run.answer(message.payloads)
        return self.end()

    def run_chunk(self, header: ChunkHeader, payloads: list[Payload]) -> Message:
        """Run a chunk. Begin the run before it and end the run after it, if the header says so."""
        more: dict[str, Any] = {}
        if header.begin:
            # The definitions leave the message, so that their descriptors close before the work.
            if (ready := self.begin(header.begin, payloads.pop(0))).kind == Kind.REFUSED:
                return ready
            self.status.is_loading, more["begin_seconds"] = 0, ready.body
        assert self.run
        reply = self.run.run_chunk(header, payloads)
        if header.may_end and self.run.can_end_early() and not reply.body.failures:
            began, more["report"] = time.perf_counter(), self.end().body
            more["end_seconds"] = time.perf_counter() - began
        return reply._replace(body=reply.body._replace(**more)) if more else reply

    def begin(self, begin: Begin, definitions: Payload) -> Message:
        began, self.status.stage = time.perf_counter(), Stage.LOADING
        self.status.seen.write(0, None)
        self.status.started.write(0, None)
        self.line_tracker.active.set()
        namespace = vars(self.main)
        namespace.update(vars(ModuleType("__main__")), __builtins__=builtins)
        self.held.keep_only(begin.held)
        run = self.run = WorkerRun(begin, namespace, self.status, self.held)
        budget.enforce(begin.budget, self.line_tracker)
        stage = Stage.LOADING
        try:
            state: ProcessState = pickle.loads(begin.process_state)
            forwarding.begin_run(root_logs=state.root_logs)
            self.import_hook.follow(state.locations)
            stage = Stage.RUNNING  # An error in a set-up is one in the user's code.
            self.preparation.begin_run(state, begin.threads)
            stage, prepared = Stage.LOADING, time.perf_counter() - STATE.import_seconds
            run.load(definitions)
        except BaseException as error:
            payloads: list[Payload] = []
            return Message(Kind.REFUSED, run.describe(-1, stage, error, payloads), payloads)
        now = time.perf_counter()
        loading = max(0.0, now - STATE.import_seconds - prepared)
        return Message(Kind.READY, (now - began - loading, loading))

    def end(self) -> Message:
        assert self.run
        self.status.stage = Stage.RETURNING
        report = self.run.report()
        try:
            handles.flush_all()
        except Exception as error:
            warn(f"A per_worker handle could not be flushed: {error!r}")
        report = report._replace(
            is_clean=self.preparation.end_run(), held=frozenset(self.held.copies)
        )
        self.exit_handlers.end_run()
        self.run.close()
        self.run = None
        if (end_own_workers := STATE.end_own_workers) and not STATE.kept.values:
            gc.collect()  # This lets a dropped DataLoader end its workers itself.
            end_own_workers()
        self.line_tracker.active.clear()
        self.line_tracker.gpu_memory.end_run()
        if len(sys.modules) != self.modules_seen:
            report = report._replace(stamps=staleness.users_stamps(), versions=upgrades.versions())
        self.modules_seen = len(sys.modules)
        self.preparation.process.folder.leave()
        self.status.fixed_threads = self.preparation.process.threads.fixed
        self.shrinker.end_run(is_growth_wanted=self.held.has_grown)
        self.held.has_grown = False
        return Message(Kind.ENDED, report)

    def exit(self) -> NoReturn:
        """Exit as Python does, now that the channel has closed. A run may still be open."""
        self.run = None
        self.line_tracker.active.clear()
        self.preparation.process.folder.return_to_last()
        self.exit_handlers.exit(self.preparation.set_up_variables())

    def on_import(self, name: str) -> None:
        if name in PATCHES:
            PATCHES[name](sys.modules[name])
        if name in known.LIBRARIES:
            self.preparation.process.set_up(name)
        if name in thread_limits.LIBRARIES:
            self.preparation.process.threads.limit(name)
        if name in rng.LIBRARIES and self.run:
            self.run.seeder.seed_library(name)

    def ask_kernel(self, request: tuple[Any, ...]) -> Message | None:
        if STATE.is_forked_child:
            return None
        with self.receive_lock, self.send_lock:
            if self.run is None:
                return None
            protocol.send(self.channel, Message(Kind.NEED, request))
            return protocol.receive(self.channel)

    def send_output(self, kind: Kind, body: Any) -> None:
        """Send a display, log or warning. Wait for a display to show, to keep output in order."""
        if STATE.is_forked_child:
            print(forwarding.as_text(kind, body), file=sys.stderr)
            return
        with self.send_lock:
            if self.run is None:
                return
            shown, deadline = self.status.displays_shown, time.monotonic() + _DISPLAY_WAIT
            protocol.send(self.channel, Message(kind, body))
            if kind == Kind.DISPLAY:
                while self.status.displays_shown == shown and time.monotonic() < deadline:
                    time.sleep(0.001)


def prepare() -> None:
    """Patch the template's modules. Doing it in each worker would copy megabytes of pages."""
    for name in ON_IMPORT.keys() & sys.modules.keys():
        ON_IMPORT[name](sys.modules[name])


def main(channel: system.Channel, page: memoryview) -> NoReturn:
    worker = _Worker(channel, page)
    with contextlib.suppress(EOFError):
        worker.serve()
    worker.exit()
