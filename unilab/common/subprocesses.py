"""Runs one of unilab's modules in a process of its own, so that a crash there is only an error here."""

import os
import signal
import subprocess
import sys
from pathlib import Path


class ChildError(OSError):
    """Holds the child's last words."""


def run_module(module: str, *arguments: str, timeout: float | None = None, **variables: str) -> str:
    """Its standard output. `variables` are added to its environment."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", module, *arguments],
            env=os.environ | variables | {"PYTHONPATH": paths},
            capture_output=True,
            errors="replace",
            timeout=timeout,
            start_new_session=True,  # Ctrl-C asks training to save, and must not kill a clip first
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise ChildError(f"it gave no answer in {timeout} s") from None
    last = child.stderr.strip().rpartition("\n")[2]
    if child.returncode < 0:
        raise ChildError(f"it crashed with {signal.Signals(-child.returncode).name}. {last}".strip())
    if child.returncode:
        raise ChildError(last or f"exit status {child.returncode}")
    return child.stdout
