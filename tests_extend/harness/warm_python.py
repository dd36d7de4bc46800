"""A stand-in for the `python` command whose processes start with torch already imported.

`python warm_python.py MODULES` imports torch and those modules once, and forks for each client of
the listening socket that is its standard output. Unless asked to, it imports neither mega_adapt nor
Megatron, so that a fork can import them in any order and under any settings.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from types import ModuleType

# The slow part of importing Megatron.
PRELOADED = (
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "torch.utils.cpp_extension",
)


def client(address):
    """Hands this process's command line, environment and streams to a fork, and ends as it does."""
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rw") as lines:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        print(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd()]), file=lines, flush=True)
        sys.exit(int(lines.readline() or 1))


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def accept_in_a_fork(listener):
    """The server itself never returns. It ends when its standard input closes."""
    signal.signal(signal.SIGCHLD, reap)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def fork_and_supervise(connection):
    """Returns in the child. The parent reports its exit code, and ends it if the client goes."""
    child = os.fork()
    if child == 0:
        connection.close()
        return

    def end_with_the_client():
        try:
            connection.recv(1)
        finally:
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_the_client).start()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    connection.sendall(f"{code}\n".encode())
    threading.Event().wait()


def run_as_python(arguments):
    if arguments[0] == "-u":
        sys.stdout.reconfigure(line_buffering=True)
        del arguments[0]
    first = arguments[0]
    start = {"-c": "", "-m": os.getcwd()}.get(first, os.path.dirname(os.path.realpath(first)))
    sys.path[:1] = [start, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    importlib.invalidate_caches()
    main = sys.modules["__main__"] = ModuleType("__main__")
    if first == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], vars(main))
    elif first == "-m":
        sys.argv = arguments[1:]
        sys.modules.pop(arguments[1], None)  # runpy warns if it is imported already
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(first, run_name="__main__")


def run_and_end_at_once(arguments):
    """Taking torch's modules apart would cost most processes more than their work does."""
    try:
        run_as_python(arguments)
        code = 0
    except SystemExit as ending:
        code = ending.code or 0
    except BaseException:
        code = traceback.format_exc().rstrip()
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def main():
    listener = socket.socket(fileno=os.dup(1))
    os.dup2(2, 1)
    gc.disable()
    for name in *PRELOADED, *sys.argv[1:]:
        with contextlib.suppress(ModuleNotFoundError):  # some releases lack megatron.training
            importlib.import_module(name)
    sys.stdout.flush()
    gc.freeze()  # or a fork's first collection would copy every page
    gc.enable()
    connection = accept_in_a_fork(listener)
    os.setsid()
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile() as lines:
        arguments, environment, folder = json.loads(lines.readline())
    fork_and_supervise(connection)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    run_and_end_at_once(arguments)


if __name__ == "__main__":
    main()
