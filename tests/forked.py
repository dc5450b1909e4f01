"""Runs a program in a process of its own, forked from one that has imported torch already."""

import multiprocessing
import os
import runpy
import sys
import traceback

_CONTEXT = multiprocessing.get_context("forkserver")
# These take most of a short program's time. Nothing of ours is among them.
_CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "pytest", "numba"]
)


def _main(script, arguments, log, environment, folder):
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(environment)
    os.chdir(folder)
    sys.argv = [script, *arguments]
    sys.modules["torch"].set_num_threads(1)
    code = 0
    try:
        runpy.run_path(script, run_name="__main__")
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    os._exit(code)  # gloo's threads can abort an interpreter that is shutting down


class Program:
    """It starts at once, in the folder of `log`."""

    def __init__(self, script, arguments, log, environment):
        log.write_text("")
        given = str(script), [*map(str, arguments)], log, environment, log.parent
        self._log, self._process = log, _CONTEXT.Process(target=_main, args=given)
        self._process.start()

    def result(self):
        """Its exit code and output."""
        try:
            self._process.join(400)
            return self._process.exitcode, self._log.read_text()
        finally:
            self.kill()

    def kill(self):
        self._process.kill()
