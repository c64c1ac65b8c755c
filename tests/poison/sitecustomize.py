"""With this folder on PYTHONPATH, a brainsieve process gains this folder's methods, and a decoder that
misbehaves according to a file's name:

    crash   segmentation fault          hang    never returns, and ignores the time limit's alarm
    greedy  asks for 64 GB              dawdle  swallows the alarm, and then returns
    gated   waits for $POISON_GATE      toxic   crashes discovery, not the decoder

Each name that is decoded is added to the file $POISON_LOG.
"""

import ctypes
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from brainsieve import ingest, methods, models


def open_study(parts):
    from brainsieve.ingest import loading

    name = Path(parts[0].source).name
    if "POISON_LOG" in os.environ:
        with Path(os.environ["POISON_LOG"]).open("a") as log:
            print(name, os.getpid(), file=log)
    if "crash" in name:
        ctypes.string_at(0)
    if "hang" in name:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        time.sleep(3600)
    if "dawdle" in name:
        with suppress(Exception):
            time.sleep(3600)
    if "greedy" in name:
        bytearray(64 << 30)
    while "gated" in name and not Path(os.environ["POISON_GATE"]).exists():
        time.sleep(0.02)
    return loading.open_study(parts)


def index_files(entries, *roots):
    from brainsieve.ingest import discovery

    if any("toxic" in Path(entry.url).name for entry in entries):
        ctypes.string_at(0)
    return discovery.index_files(entries, *roots)


ingest.open_study, ingest.index_files = open_study, index_files
models.METHODS = (*models.METHODS, "bright-spot", "shaded-spot")
methods.__path__.append(str(Path(__file__).parent))
