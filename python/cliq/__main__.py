"""The `cliq` command, which is a program of its own inside the package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these, which the ranks would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = str(Path(__file__).parent / "bin" / "cliq")
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
