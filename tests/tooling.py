"""Declares tests/tools/sample_tool.py in a home, and reads the record of its calls."""

import json
import shutil
import sys
from pathlib import Path

import psutil

from brainsieve.demo.archive import write_nifti
from brainsieve.imaging.volume import Volume
from brainsieve.schema.findings import Series
from tests.scanning import AFFINE, _voxels
from tests.servers import is_alive

SPOT_ML = 36 * 0.09  # of a study with a tumour


def declare_tool(home, mode="mask", *arguments, name="spots", **keys):
    """Append a declaration to `tools.toml`, or replace that of the same `name`. `keys` hold TOML values."""
    home.mkdir(parents=True, exist_ok=True)
    if not (home / "sample_tool.py").exists():
        shutil.copy(Path(__file__).with_name("tools") / "sample_tool.py", home)
    command = [sys.executable, "-S", "sample_tool.py", "{input}", "{output}", mode, *arguments]
    defaults = {"labels": '{ 1 = "tumor" }', "env": f'{{ CALL_LOG = "{home / "calls"}" }}'}
    lines = (
        f"{key} = {value}\n" for key, value in ({"command": json.dumps(command)} | defaults | keys).items()
    )
    (home / f"{name}.table").write_text(f"[{name}]\n{''.join(lines)}")
    (home / "tools.toml").write_text("".join(path.read_text() for path in sorted(home.glob("*.table"))))


def write_study(path, seed, *, tumor=True, is_marked=False):
    """Write a volume for `spot_model`. The sample tool applies its mode to one that `is_marked`."""
    voxels = _voxels(seed, (12, 64, 64), tumor)
    voxels[0, 0, 0] = 7 * is_marked
    path.parent.mkdir(parents=True, exist_ok=True)
    write_nifti(Volume(voxels, AFFINE, Series()), path)
    return path


def list_calls(home):
    path = home / "calls"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def is_cleaned_up(home):
    """Return whether no process and no directory of any call is left."""
    calls = list_calls(home)
    pids = {pid for call in calls for pid in call["pids"]}
    has_processes = any(process.pid in pids and is_alive(process) for process in psutil.process_iter())
    return not has_processes and not any(Path(call["directory"]).exists() for call in calls)
