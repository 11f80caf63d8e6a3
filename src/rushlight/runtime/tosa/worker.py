"""The child process in which Arm's reference model runs, since a bad graph can crash it.

It is started by its path. Requests come pickled on its standard input, and replies leave likewise.
"""

import faulthandler
import os
import pickle
import sys
from typing import BinaryIO


def serve(requests: BinaryIO, replies: BinaryIO) -> None:
    from tosa_tools import tosa_reference_model

    files: dict[str, bytes] = {}
    while True:
        try:
            path, contents, inputs, seconds = pickle.load(requests)
        except EOFError:
            return
        faulthandler.dump_traceback_later(seconds, exit=True)  # even if this process is orphaned
        try:
            outputs, status = tosa_reference_model.run(files.setdefault(path, contents), inputs)
            reply = status.name, [output.tobytes() for output in outputs]
        except (ValueError, RuntimeError) as error:
            print(error, file=sys.stderr, flush=True)
            reply = "TOSA_ERROR", []
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as to_parent:
        os.dup2(2, 1)  # what the reference model prints goes to the log
        serve(sys.stdin.buffer, to_parent)
