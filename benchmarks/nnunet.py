"""The round trip with the real nnU-Net: export a cohort, check it, train briefly, and run the model back.

ARCHIVE holds a few studies with FLAIR and T1 after contrast. BIN is the `bin` directory of a separate virtual
environment with `nnunetv2`. The network is tiny and trains on the CPU, so its Dice says nothing of nnU-Net.

python -m benchmarks.nnunet ARCHIVE BIN [--iterations N]
"""

import json
import shutil
import subprocess
from pathlib import Path

import click

from benchmarks.common import scratch
from tests.servers import Site

_DATASET = "Dataset501_Cohort"
_TRAINER = """
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

class BriefTrainer(nnUNetTrainer):
    def __init__(self, plans, configuration, fold, dataset_json, device=torch.device("cpu")):
        super().__init__(plans, configuration, fold, dataset_json, device)
        self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 1, {iterations}, 1

    def perform_actual_validation(self, save_probabilities=False):
        pass
"""
_DECLARATION = """
[my-unet]
command = {command}
sequences = ["flair", "t1c"]
labels = {{ 1 = "nonenhancing_core", 2 = "edema", 3 = "enhancing" }}
env.nnUNet_results = "{root}/results"
env.nnUNet_extTrainer = "{root}/trainer"
env.OMP_WAIT_POLICY = "passive"
"""


def shrink_network(plans_path: Path) -> None:
    plans = json.loads(plans_path.read_text())
    configuration = plans["configurations"]["2d"]
    architecture = configuration["architecture"]["arch_kwargs"]
    architecture["features_per_stage"] = [min(count // 4, 32) for count in architecture["features_per_stage"]]
    configuration["batch_size"] = 4
    plans_path.write_text(json.dumps(plans))


@click.command()
@click.argument("archive", type=click.Path(exists=True, resolve_path=True))
@click.argument("bin_directory", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--iterations", default=1000, show_default=True)
def main(archive: str, bin_directory: Path, iterations: int) -> None:
    with scratch() as root, Site(root / "site") as site:
        environment = site.env | {
            f"nnUNet_{name}": str(root / name) for name in ("raw", "preprocessed", "results")
        }

        def run_nnunet(command_line: str) -> None:
            program, *arguments = command_line.split()
            subprocess.run([bin_directory / program, *arguments], env=environment, check=True)

        site.run("scan", archive, timeout=3600)
        site.run("export", "--format", "nnunet", "--sequences", "flair,t1c", "--out", root / "raw" / _DATASET)
        run_nnunet("nnUNetv2_plan_and_preprocess -d 501 --verify_dataset_integrity -c 2d -np 1 -npfp 1")
        shutil.copy(root / "raw" / _DATASET / "splits_final.json", root / "preprocessed" / _DATASET)
        shrink_network(root / "preprocessed" / _DATASET / "nnUNetPlans.json")
        (root / "trainer").mkdir()
        (root / "trainer/brief_trainer.py").write_text(_TRAINER.format(iterations=iterations))
        environment |= {"nnUNet_extTrainer": str(root / "trainer"), "nnUNet_n_proc_DA": "0"}
        environment["OMP_WAIT_POLICY"] = "passive"  # spinning threads stall on a busy machine
        run_nnunet("nnUNetv2_train 501 2d 0 -tr BriefTrainer -device cpu")

        options = "-i {input} -o {output} -d 501 -c 2d -f 0 -tr BriefTrainer -device cpu"
        options += " --disable_tta -npp 0 -nps 0"
        command = json.dumps([str(bin_directory / "nnUNetv2_predict"), *options.split()])
        (site.home / "tools.toml").write_text(_DECLARATION.format(command=command, root=root))
        for arguments in (
            ("run-tool", "my-unet"),
            ("compare", "--tool", "my-unet"),
            ("run-tool", "my-unet", "--use-mask"),
        ):
            click.echo(site.run(*arguments, timeout=3600).stdout)


if __name__ == "__main__":
    main()
