"""`brainsieve find-similar`."""

import json
from dataclasses import asdict

import click

from brainsieve.cli.options import ID_TYPE
from brainsieve.cli.summary import print_table
from brainsieve.db.admin import audit
from brainsieve.schema.adaptation import DEFAULT_SIMILAR_COUNT, MAX_SIMILAR_COUNT, SimilarLesion
from brainsieve.service.context import Service
from brainsieve.service.similar_lesions import find_similar_lesions


@click.command()
@click.argument("study_id", metavar="STUDY", type=ID_TYPE)
@click.option(
    "--limit",
    type=click.IntRange(1, MAX_SIMILAR_COUNT),
    default=DEFAULT_SIMILAR_COUNT,
    show_default=True,
    help="The number of lesions to list.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with the lesions in `items`.")
def find_similar(study_id: int, limit: int, as_json: bool) -> None:
    """List the lesions that are nearest to the main lesion of STUDY, one for each other patient."""
    service, actor = Service(), audit.get_local_actor()
    similar = find_similar_lesions(service, study_id, limit, actor=actor)
    with service.engine.begin() as connection:
        audit.record_event(connection, actor, "searched_similar", study_id=study_id)
    if as_json:
        click.echo(json.dumps(asdict(similar)))
    elif similar.items:
        header = ["study", "similarity", "final label", "by", "region", "source"]
        print_table([header, *map(_format_row, similar.items)])
    else:
        click.echo(f"No similar lesions: {similar.reason_text or 'no other patient has a comparable one'}.")


def _format_row(item: SimilarLesion) -> list[str]:
    labels = [item.final_label, item.final_label_source]
    return [str(item.study_id), f"{item.similarity:.3f}", *labels, item.region or "", item.source]
