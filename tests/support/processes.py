"""Programs that run in a Python of their own."""

import os
import subprocess
import sys
from pathlib import Path

import tensorops

FOLDERS = Path(tensorops.__file__).parents[1], Path(__file__).parents[1]


def printed(code, *flags, **variables):
    """The words that the program prints. It must end well, and say nothing on its standard error."""
    start = f"import sys; sys.path += {list(map(str, FOLDERS))!r}\n"
    command = [sys.executable, *flags, "-c", start + code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | variables)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.split()
