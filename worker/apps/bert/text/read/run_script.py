"""Runs the script in argv[1] for python.c, which reads the cause of a failure from descriptor 3."""

import sys

# Files in the working folder must not be imported.
sys.path[:] = filter(None, sys.path)

import os  # noqa: E402
import signal  # noqa: E402

CAUSE = 3


def run() -> object:
    """Returns what sys.exit() would take."""
    try:
        exec(sys.argv.pop(1), {"__name__": "__main__"})
    except SystemExit as stop:
        return stop.code
    except ModuleNotFoundError as missing:
        package = str(missing.name).partition(".")[0]
        return (
            f"the Python package {package} is needed, and {sys.executable} lacks it; run "
            f"'pip install {package}' in a virtual environment, and activate that"
        )
    except Exception as error:
        return str(error) or type(error).__name__
    return None


# Ctrl-C, or the end of the reader, ends the script without a traceback.
if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
if cause := run():
    os.write(CAUSE, str(cause).encode(errors="surrogateescape"))
    sys.exit(1)
