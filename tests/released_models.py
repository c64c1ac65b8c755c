"""The `network` models that earlier releases shipped."""

import subprocess

import pytest

from brainsieve.models import Model
from tests.servers import REPOSITORY


def read_released_model(commit):
    command = ["git", "show", f"{commit}:brainsieve/models/network.model"]
    if (shown := subprocess.run(command, capture_output=True, cwd=REPOSITORY)).returncode:
        pytest.skip(f"this checkout lacks commit {commit}")
    return Model.from_bytes(shown.stdout)
