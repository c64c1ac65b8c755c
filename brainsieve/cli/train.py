"""`brainsieve train`"""

import importlib.util
import logging
import os
from pathlib import Path
from typing import Any

import click

from brainsieve.errors import BrainsieveError
from brainsieve.models import Model, load_model
from brainsieve.private_files import write_private_file
from brainsieve.schema.findings import DEFAULT_METHOD, METHODS

_TRAIN_EXTRA_MODULES = ("torch", "timm", "onnx")
_OPTIONS_BY_METHOD = {
    "network": {
        "base": "--from",
        "steps": "--steps",
        "checkpoint": "--checkpoint",
        "rules": "--rules",
        "donors": "--donors",
    },
    "dwt-pnn": {"wavelet": "--wavelet", "levels": "--levels"},
}


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--method", type=click.Choice(METHODS), default=DEFAULT_METHOD, show_default=True)
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), required=True, help="The model to write."
)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@click.option("--from", "base", metavar="MODEL", help="network: fine-tune this model file, or `shipped`.")
@click.option("--steps", type=click.IntRange(min=1), help="network: how many batches to train on.")
@click.option(
    "--checkpoint",
    type=click.Path(file_okay=False, path_type=Path),
    help="network: save progress in this folder, and resume from it.",
)
@click.option(
    "--rules",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="network: a JSON file that says where each type may be named.",
)
@click.option(
    "--donors",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="network: a directory of lesions of other types, to paste into healthy slices.",
)
@click.option("--wavelet", help="dwt-pnn: a discrete wavelet of PyWavelets.  [default: haar]")
@click.option("--levels", type=int, help="dwt-pnn: levels of decomposition.  [default: 5]")
def train(data: Path, method: str, out: Path, seed: int, **options: Any) -> None:
    """Train a model on DATA: a label list (CSV), or a folder for each class.

    Cases marked `test` are left out. Use the model with `brainsieve scan --model FILE`.
    """
    overrides = {name: value for name, value in options.items() if value is not None}
    for option_method, flags in _OPTIONS_BY_METHOD.items():
        if option_method != method and (
            invalid_flags := [flag for name, flag in flags.items() if name in overrides]
        ):
            raise click.UsageError(f"{invalid_flags[0]} is for --method {option_method}, not {method}")
    if out.resolve() == data.resolve():
        raise click.UsageError("--out would overwrite DATA")
    out.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(out.parent, os.W_OK):  # fail before training, which takes hours
        raise BrainsieveError(f"cannot write {out}: permission denied")

    model = (
        _train_network(data, seed, **overrides)
        if method == "network"
        else _train_published_method(data, method, seed, **overrides)
    )
    write_private_file(out, model.content)
    click.echo(f"Wrote {out}: {method}, with the classes {', '.join(model.classes)}.")
    for source, metrics in model.manifest.get("cross_validation", {}).items():
        click.echo(
            f"{source}: {metrics['accuracy']:.1%} of {metrics['slices']} slices right in cross-validation."
        )
    if not model.manifest.get("screen"):
        click.echo("The training images do not all pass for brain MRI, so this model will analyse any image.")


def _train_published_method(data: Path, method: str, seed: int, **settings: Any) -> Model:
    from brainsieve.methods.dwt_pnn import DwtPnn
    from brainsieve.methods.entropy_hu import EntropyHu
    from brainsieve.training import published

    return published.train(data, DwtPnn(**settings) if method == DwtPnn.method else EntropyHu(), seed=seed)


def _train_network(data: Path, seed: int, base: str | None = None, **options: Any) -> Model:
    if missing := [name for name in _TRAIN_EXTRA_MODULES if importlib.util.find_spec(name) is None]:
        raise BrainsieveError(
            f"training the network needs {', '.join(missing)}: install brainsieve with its `train` extra, "
            "or choose --method entropy-hu or dwt-pnn"
        )
    from brainsieve.training import network

    network.log.setLevel(logging.INFO)
    network.log.addHandler(logging.StreamHandler())
    base_model = None if base is None else load_model("network", None if base == "shipped" else base)
    return network.train(data, base=base_model, seed=seed, **options)
