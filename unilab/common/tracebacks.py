"""Points at the user's own line in a traceback."""

import os
import sysconfig
import traceback
from pathlib import Path

_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), Path(__file__).parents[1])
_NOT_THE_USERS = tuple(f"{folder}{os.sep}" for folder in _LIBRARIES)


def users_line(error: BaseException) -> str:
    """Such as " at net.py:12", for the innermost frame that is neither a library's nor unilab's. Or nothing."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(_NOT_THE_USERS)]
    return f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
