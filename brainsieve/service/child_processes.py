"""The lifetime of pool processes."""

import os
import threading
import time

_PARENT_POLL_SECONDS = 0.2


def exit_with_parent(parent_pid: int) -> None:
    """In a pool process: exit once `parent_pid` has died, since a killed parent cannot stop its pool."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()
