"""Cleaning up after a process that may be killed without warning."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress


class CleanupProcess:
    """A watchdog that runs a command if this process ends before `dismiss`.

    A shell, in a session of its own and no child of ours, waits on a pipe that only we hold open.
    """

    def __init__(self, command: Sequence[str]) -> None:
        self._pipe: int | None = None
        if sys.platform != "win32":
            theirs, self._pipe = os.pipe()
            script = 'exec 3<&0; (read -r word <&3 || { sleep 1; exec "$@"; }) &'
            subprocess.run(
                ["sh", "-c", script, "farm-cleanup", *command],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                check=False,
            )
            os.close(theirs)

    def dismiss(self) -> None:
        if (pipe := self._pipe) is not None:
            self._pipe = None
            with suppress(OSError):
                os.write(pipe, b"done\n")
            os.close(pipe)
