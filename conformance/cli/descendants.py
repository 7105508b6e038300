"""Ending the processes that this one has started, and those that they have."""

from contextlib import suppress

import psutil

_SECONDS_TO_CLEAR_UP = 1


class Descendants:
    """Those that appear from now on."""

    def __init__(self) -> None:
        self._earlier = set(psutil.Process().children(recursive=True))

    def stop(self) -> None:
        for end in (psutil.Process.terminate, psutil.Process.kill):
            processes = set(psutil.Process().children(recursive=True)) - self._earlier
            for process in processes:
                with suppress(psutil.Error):
                    end(process)
            psutil.wait_procs(processes, timeout=_SECONDS_TO_CLEAR_UP)
