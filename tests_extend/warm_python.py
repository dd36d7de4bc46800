"""A stand-in for the `python` command whose processes start with torch already imported.

`python warm_python.py FD` imports torch once, and forks for each client that connects to the
listening socket FD. It imports neither mega_adapt nor Megatron, so that a fork can import them in
any order and under any settings.
"""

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


def main():
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # or a fork's first collection would copy every page
    gc.enable()
    connection = accept_in_a_fork(socket.socket(fileno=int(sys.argv[1])))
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
    run_as_python(arguments)


if __name__ == "__main__":
    main()
