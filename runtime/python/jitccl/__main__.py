"""The jitccl command."""

import os
import signal
import sys
from pathlib import Path

from . import _libraries


def main() -> None:
    folders = [os.environ.get("JITCCL_LIBRARY_PATH", ""), *_libraries.folders()]
    os.environ["JITCCL_LIBRARY_PATH"] = ":".join(filter(None, folders))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # The program would inherit Python's ignoring it.
    os.execv(Path(__file__).parent / "bin" / "jitccl", ["jitccl", *sys.argv[1:]])


if __name__ == "__main__":
    main()
