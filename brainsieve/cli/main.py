"""The command group. A command's module is imported only when it runs, so that `--help` is instant."""

import atexit
import gc
import importlib
import os
from typing import Any

import click

from brainsieve import __version__
from brainsieve.errors import BrainsieveError

# Command name -> summary. The command `a-b` is the attribute `a_b` of the module `brainsieve.cli.a_b`.
COMMANDS = {
    "scan": "Find the brain studies in files and folders, and analyse them.",
    "demo": "Scan a small synthetic archive.",
    "watch": "Keep folders, buckets and a PACS scanned.",
    "status": "Show batches, studies and workers.",
    "export": "Write results as tables, as a BIDS or nnU-Net cohort, or as DICOM.",
    "compare": "List the studies on which two models, releases or a tool's masks differ.",
    "reading": "Run a blinded double reading, and report the readers' agreement.",
    "import-diagnoses": "Import the site's reference diagnoses from a CSV or Excel file.",
    "diagnoses": "List and withdraw imports of reference diagnoses.",
    "validate": "Score the stored results against diagnoses and verdicts.",
    "adapt": "Fit the site's own model from stored results.",
    "find-similar": "List the most similar lesions of other patients.",
    "run-tool": "Run a tool from tools.toml on the chosen studies.",
    "pause": "Start no more studies of a batch.",
    "resume": "Go on with a paused batch.",
    "cancel": "Cancel a batch or a study.",
    "retry": "Try failed and cancelled studies again.",
    "recompute": "Apply another threshold or model to known studies, or analyse them afresh.",
    "pacs": "Scan a PACS, receive studies from it, and send results back.",
    "up": "Run the API, workers and a private Redis on this machine.",
    "serve": "Run the API and the review pages.",
    "worker": "Run a worker.",
    "keys": "Make, list and revoke API keys.",
    "tombstones": "List and readmit deleted studies.",
    "backup": "Copy the database and the artifacts into a verified file.",
    "restore": "Bring a backup into an empty home.",
    "doctor": "Check the installation and its settings.",
    "paper": "Write a published method's own tables and figures for your images.",
    "train": "Train a model on your own data.",
    "evaluate": "Measure a model on labelled data.",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        command: click.Command = getattr(importlib.import_module(f"{__package__}.{name}"), name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command. Report a user or environment error in one line, without a traceback."""
        if os.name == "nt":
            raise click.ClickException("the commands need Linux or macOS; on Windows, use WSL 2 or Docker")
        # Garbage collection during imports and at exit costs 10% of a short command's run time.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
        try:
            return super().invoke(ctx)
        except click.ClickException, click.exceptions.Exit:
            raise  # skip the slow imports below
        except BrokenPipeError:
            raise  # click exits silently, as `scan --json | head` requires
        except (BrainsieveError, OSError) as error:
            raise click.ClickException(str(error)) from error
        except Exception as error:
            from botocore.exceptions import BotoCoreError
            from sqlalchemy.exc import DBAPIError

            if isinstance(error, DBAPIError):
                raise click.ClickException(f"cannot use the database: {error.orig}") from error
            if isinstance(error, BotoCoreError):
                raise click.ClickException(f"cannot use S3: {error}") from error
            raise


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="brainsieve")
def main() -> None:
    """Find, outline and classify brain tumours in MRI archives. For research only: not a medical device."""
