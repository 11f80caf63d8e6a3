"""The child process in which Arm's reference model runs, since a bad graph can crash it.

It is started by its path, with the number of a socket to its parent.
"""

import signal
import sys
from multiprocessing.connection import Connection


def serve(parent: Connection) -> None:
    from tosa_tools import tosa_reference_model

    files: dict[str, bytes] = {}
    while True:
        try:
            path, contents, inputs, seconds = parent.recv()
        except (EOFError, ConnectionError):
            return
        signal.setitimer(signal.ITIMER_REAL, seconds)  # ends this process even if it is orphaned
        try:
            outputs, status = tosa_reference_model.run(files.setdefault(path, contents), inputs)
            reply = status.name, [output.tobytes() for output in outputs]
        except (ValueError, RuntimeError) as error:
            print(error, file=sys.stderr, flush=True)
            reply = "TOSA_ERROR", []
        signal.setitimer(signal.ITIMER_REAL, 0)
        parent.send(reply)


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    serve(Connection(int(sys.argv[1])))
