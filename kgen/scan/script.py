"""Runs `python SCRIPT ARGS`, and collects the lines that the recorders in its processes send."""

import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

STARTUP = Path(__file__).absolute().with_name("startup")
END = b"end\n"


class Run(NamedTuple):
    exit_code: int
    events: Counter[bytes]


def run_script(script: str, args: Sequence[str]) -> Run:
    with tempfile.TemporaryDirectory(prefix="kgen-scan-") as folder:
        pipe = os.path.join(folder, "events")
        os.mkfifo(pipe)
        search_path = os.pathsep.join(filter(None, (str(STARTUP), os.getenv("PYTHONPATH"))))
        environment = os.environ | {"PYTHONPATH": search_path, "KGEN_SCAN_PIPE": pipe}
        # Open for writing too, so that it stays open while the script's processes come and go.
        with open(os.open(pipe, os.O_RDWR), "rb") as lines, ThreadPoolExecutor(1) as reader:
            events = reader.submit(lambda: Counter(iter(lines.readline, END)))
            try:
                command = [sys.executable, "--", script, *args]
                process = subprocess.Popen(command, env=environment, close_fds=False)
                with _signals_going_to(process):
                    code = process.wait()
            finally:
                os.write(lines.fileno(), END)
    return Run(code if code >= 0 else 128 - code, events.result())  # A signal, as shells give it.


@contextmanager
def _signals_going_to(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """The script decides what a signal does, and the scan lives on to report."""

    def forward(number: int, _: object) -> None:
        if number != signal.SIGINT or not _in_foreground():  # Ctrl-C reaches the script by itself.
            process.send_signal(number)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    with suppress(OSError), open(os.ctermid(), "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
