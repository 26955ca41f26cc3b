"""Runs a command until a deadline, and leaves no process behind."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

GRACE_SECONDS = 10  # For a command that is out of time to write what it has.
#: While it is set, every deadline has passed.
INTERRUPTED = threading.Event()


class Done(NamedTuple):
    status: int | None  # None if it ran out of time.
    output: str


def unwind_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_configure() -> None:
    """This module is also a pytest plugin, so that a pytest that is out of time still writes its report."""
    unwind_on_sigterm()


def run(command: list[str], environment: dict[str, str], folder: Path, deadline: float) -> Done:
    """At the deadline, the command is ended with its children."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
        )
        status = _wait(process, deadline)
        if status is None:
            os.killpg(process.pid, signal.SIGTERM)
            if _wait(process, time.monotonic() + GRACE_SECONDS) is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        return Done(status, log.read())


def _wait(process: subprocess.Popen[bytes], deadline: float) -> int | None:
    while process.poll() is None and time.monotonic() < deadline and not INTERRUPTED.is_set():
        time.sleep(0.05)
    return process.poll()
