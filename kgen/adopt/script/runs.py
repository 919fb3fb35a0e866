"""Starts a run of the script, and takes its result."""

import os
import pickle
import subprocess
import sys
from typing import Any

from kgen.adopt.script.records import RESULT, Failure, Job
from kgen.errors import Refusal

SETTINGS = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONHASHSEED": "0", "WANDB_MODE": "disabled"}
SHOWN_LINES = 25


def run(job: Job) -> Any:
    """The first run prints to stderr. The second would repeat that, so only its failure shows."""
    temporary, request, log = (job.scratch / name for name in ("tmp", "job.pickle", "log"))
    temporary.mkdir(parents=True)
    request.write_bytes(pickle.dumps(job))
    command = [sys.executable, "-m", "kgen.adopt.script.child", str(request)]
    environment = os.environ | SETTINGS | {"TMPDIR": str(temporary)}
    with log.open("wb") as kept:
        output: Any = 2 if job.patched is None else kept
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        code = subprocess.run(command, env=environment, **streams).returncode

    path = job.scratch / RESULT
    result = pickle.loads(path.read_bytes()) if path.exists() else None
    if not isinstance(result, Failure | None):
        return result
    why = result.message if result else f"its process ended with the code {code}"
    if job.patched is None:
        raise Refusal(f"Cannot adopt {job.script}: {why}. Nothing was written.")
    tail = "\n".join(log.read_text("utf-8", "replace").splitlines()[-SHOWN_LINES:])
    raise Refusal(
        f"{job.script} ran unchanged, but not with its patch and swap: {why}. "
        f"Nothing was written. Its last lines were:\n{tail}"
    )
