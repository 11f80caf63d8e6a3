"""Lets Ctrl-C, or any signal whose Python handler raises, end a call that is inside a loop.

Python runs handlers only between its own instructions, and only on the main thread. So every 64th
trip of a loop asks harness.c, which runs them if they are due. A handler that returns lets the
call go on. A model without loops never asks.
"""

import ctypes
import threading

INTERRUPTED = 100
"""The status of an interrupted call. It is one more if the call may have written the state."""

CHECK_IN_LOOPS = (
    "-DRL_TRIP(written)={extern int rl_interrupted(void);"
    " if (++((unsigned *)scratch)[-1] % 64 == 0 && rl_interrupted())"
    f" return {INTERRUPTED} + written;}}"
)
"""Trips are counted just below the scratch, which no two threads share. A thread-local variable
would cost a function call on each trip."""

_PYTHON_API = (
    "PyThread_get_thread_ident",
    "PyGILState_Ensure",
    "PyGILState_Release",
    "PyErr_CheckSignals",
    "PyErr_Fetch",
    "PyErr_Restore",
)
"""In the order of the harness's `struct python_api`."""


def connect(library: ctypes.CDLL) -> None:
    functions = (ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in _PYTHON_API)
    api = (ctypes.c_void_p * len(_PYTHON_API))(*functions)
    library.rl_connect_signals(api, ctypes.c_ulong(threading.main_thread().ident or 0))


def take_exception(library: ctypes.CDLL) -> BaseException | None:
    """What the handler raised, after a call has returned `INTERRUPTED`."""
    try:
        ctypes.PYFUNCTYPE(None)(("rl_raise_handler_error", library))()
    except BaseException as exception:
        return exception
    return None
