"""A tool for tests: `sample_tool.py INPUT OUTPUT MODE [MASKS]`. White voxels get label 1.

It appends its process ids and directory to the file `CALL_LOG`. A study whose first voxel is 7 gets `MODE`,
and any other the mode `mask`, unless `MODE` ends with `-all`. It uses only the standard library, to be quick.
"""

import gzip
import json
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

input_directory, output_directory, mode = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
content = gzip.decompress((input_directory / "CASE_0000.nii.gz").read_bytes())
header, voxels = bytearray(content[:352]), content[352:]
mode = mode.removesuffix("-all") if voxels[0] == 7 or mode.endswith("-all") else "mask"
mask = voxels.translate(bytes(255) + b"\1")
pids, mask_path, json_path = [os.getpid()], output_directory / "CASE.nii.gz", output_directory / "CASE.json"

if mode in ("hang", "daemon"):
    pids.append(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
with Path(os.environ["CALL_LOG"]).open("a") as log:
    print(json.dumps({"mode": mode, "pids": pids, "directory": str(input_directory.parent)}), file=log)

match mode:
    case "hang":
        print("still loading", flush=True)
        while not Path(os.environ["CALL_LOG"]).with_name("gate").exists():
            time.sleep(0.05)
    case "crash":
        print("x" * 100_000, "\x1b[2J\0the weights are corrupt", sep="\n", file=sys.stderr)
        sys.exit(3)
    case "segfault":
        os.kill(os.getpid(), 11)
    case "greedy":  # each process is within the limit, and their sum is not
        script = "import time; data = b'x' * (40 << 20); time.sleep(600)"
        [child.wait() for child in [subprocess.Popen([sys.executable, "-S", "-c", script]) for _ in range(3)]]
    case "reserve":  # as CUDA does
        import mmap

        reservations = [mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE) for _ in range(12)]
    case "fill":
        (output_directory / "huge").write_bytes(bytes(3 << 20))
        time.sleep(600)
    case "shifted":
        struct.pack_into("f", header, 292, 30)  # srow_x[3]
    case "empty":
        mask = bytes(len(mask))
    case "half":  # the last three of the six rows of the spot become label 17
        first_index = mask.index(1) + 3 * 64
        mask = mask[:first_index] + mask[first_index:].replace(b"\1", b"\x11")
    case "block":
        start = (6 * 64 + 30) * 64
        mask = (bytes(start) + (bytes(30) + b"\1" * 8 + bytes(26)) * 8).ljust(len(mask), b"\0")
    case "malformed":
        json_path.write_text('{"a": 1,')
    case "symlink":
        json_path.symlink_to(input_directory / "CASE_0000.nii.gz")
    case "nothing":
        (output_directory / "locked/inner").mkdir(parents=True)
        (output_directory / "locked").chmod(0)
        sys.exit()
    case "inspect":
        current_mask = gzip.decompress(Path(sys.argv[4], "CASE.nii.gz").read_bytes())[352:]
        json_path.write_text(json.dumps({"mask": {"voxel count": sum(current_mask)}, "ratio": float("nan")}))
        Path(os.environ["CALL_LOG"]).with_name("environment").write_text(json.dumps(dict(os.environ)))
        sys.exit()
mask_path.write_bytes(gzip.compress(header + mask, 1))
