"""What `fusezoo-train` and `fusezoo-sample` both set up."""

import io
import os
import sys


def prepare_program() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A sample may hold any character.
    if os.getcwd() not in sys.path:  # For the user's own classes, as under `python -m`.
        sys.path.append(os.getcwd())
