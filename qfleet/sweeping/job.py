"""One run's process, forked from a server that has imported torch. It trains, evaluates, and dies with the sweep."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import types
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil
import torch

from qfleet.common import usercode
from qfleet.common.config import Config
from qfleet.common.errors import RunFailed, UsageError
from qfleet.common.imports import loading_torch
from qfleet.results import evaluation
from qfleet.runs import lock
from qfleet.runs.folder import Run
from qfleet.runtime import reaper
from qfleet.training import train

_CONTEXT = multiprocessing.get_context("forkserver")
_SERVER = forkserver.ForkServer()  # apart from any that the user's own code has
_STOPS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


class Order(NamedTuple):
    path: Path
    training: dict[str, Any] | None  # the arguments of `train`; None if only the evaluation is left
    evaluation: dict[str, Any]  # those of `evaluate`
    config: Config  # as planned
    environment: dict[str, str]
    code: bytes


def warm_up() -> None:
    """Start the server, which imports while the sweep is being planned. It is deaf to signals, and ends with us."""
    _SERVER.set_forkserver_preload([__name__])
    # With an unsafe path, a file in the working folder could replace a library.
    with mock.patch.dict(os.environ, PYTHONSAFEPATH="1"), loading_torch():
        resource_tracker.ensure_running()  # which would undo the mask
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        try:
            _SERVER.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _die_with(sweep: Any) -> None:
    sweep.join()
    os.kill(os.getpid(), signal.SIGKILL)


def _carry_out(order: Order) -> None:
    usercode.unpack(order.code)
    torch.set_num_threads(order.config.learner.threads or 1)
    if order.training is not None:
        train(run=order.path, resume=True, **order.training)
    if (run := Run(order.path)).status["state"] == "finished":
        for stored, given in zip(run.config.code_names, order.config.code_names, strict=True):
            if given in usercode.unimportable:  # which an earlier call handed in under another name
                usercode.unimportable[stored] = usercode.unimportable[given]
        evaluation.save(run, evaluation.evaluate(run, **order.evaluation))


def _main(order: Order, log: Path, answer: Connection) -> None:
    threading.Thread(target=_die_with, args=(multiprocessing.parent_process(),), daemon=True).start()
    error = None
    try:
        with log.open("ab") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
        os.environ.clear()
        os.environ.update(order.environment)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
        _carry_out(order)
    except KeyboardInterrupt:
        pass
    except (UsageError, RunFailed) as failure:
        error = str(failure)
    except Exception, SystemExit:
        error = f"The run raised an exception:\n{traceback.format_exc().rstrip()}"
    with contextlib.suppress(OSError, KeyboardInterrupt):
        print(f"Error: {error}\n" if error else "", end="", flush=True)
        answer.send(error)


class Job:
    """A run's process, as the sweep sees it. Its output goes to `log`."""

    def __init__(self, order: Order, log: Path) -> None:
        self._path = order.path
        self.error: str | None = None
        self.died = False  # without an answer
        warm_up()
        self.answer, theirs = _CONTEXT.Pipe(duplex=False)
        self._process = _CONTEXT.Process(target=_main, args=(order, log, theirs))
        # Otherwise the child would run the user's script again, to find code that its order has.
        main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
        try:
            with theirs, mock.patch.object(forkserver, "connect_to_new_process", _SERVER.connect_to_new_process):
                self._process.start()
        finally:
            sys.modules["__main__"] = main
        self._own: set[psutil.Process] = set()
        with contextlib.suppress(psutil.Error):
            self._own.add(psutil.Process(self._process.pid))

    def ended(self) -> bool:
        """Once it is True, the process is gone and `error` is set."""
        if self._process.is_alive() and not self.answer.poll():
            return False
        answers = []
        with contextlib.suppress(EOFError, OSError):
            answers = [self.answer.recv()] if self.answer.poll() else []
        code = self.kill()
        self.error, self.died = answers[0] if answers else _death(code), not answers
        return True

    def ask_to_stop(self) -> None:
        """By the stop file, since a second signal would give up the save. Only training has anything to save."""
        with contextlib.suppress(OSError, UsageError):
            if lock.is_held(self._path):
                Run(self._path).stop_path.touch()
            else:
                self._process.terminate()

    def kill(self) -> int | None:
        reaper.kill(reaper.with_descendants(self._own))
        self._process.join()
        self.answer.close()
        return self._process.exitcode


def _death(code: int | None) -> str:
    if code is None or code >= 0:
        return f"The run's process exited with status {code}."
    hint = ", as happens when memory runs out" * (code == -signal.SIGKILL)
    return f"The run's process died of signal {-code} ({signal.strsignal(-code)}){hint}."
