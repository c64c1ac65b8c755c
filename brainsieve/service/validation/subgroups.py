"""Partitions studies by scanner, sequence, age, year and model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from brainsieve.db.queries.labelled_studies import ModelAnswer
from brainsieve.db.tables import SEQUENCE_BITS
from brainsieve.schema.validation import Dimension
from brainsieve.service.validation.weighting import Mask

MAX_SUBGROUPS = 30  # per dimension
_UNKNOWN, _OTHER = "unknown", "other"
_AGE_GROUPS = ((18, "0-17"), (40, "18-39"), (60, "40-59"), (75, "60-74"), (200, "75+"))  # exclusive limits


def iter_subgroups(
    answers: Sequence[ModelAnswer], is_labelled: Mask
) -> Iterator[tuple[Dimension, str, Mask]]:
    """Yield each subgroup's dimension, name and members. Those with the fewest labels merge into `other`."""
    for dimension, get_name in _NAME_GETTERS.items():
        indices_by_name = defaultdict(list)
        for index, answer in enumerate(answers):
            indices_by_name[get_name(answer) or _UNKNOWN].append(index)
        if dimension is Dimension.MODEL and len(indices_by_name) == 1:
            continue
        names = sorted(indices_by_name, key=lambda name: (-is_labelled[indices_by_name[name]].sum(), name))
        merged_names = names[MAX_SUBGROUPS - 1 :] if len(names) > MAX_SUBGROUPS else []
        if merged_indices := [index for name in merged_names for index in indices_by_name.pop(name)]:
            indices_by_name[_OTHER] += merged_indices
        for name in sorted(indices_by_name, key=lambda name: (name in (_OTHER, _UNKNOWN), name)):
            members = np.zeros(len(answers), bool)
            members[indices_by_name[name]] = True
            yield dimension, name, members


def _format_scanner(answer: ModelAnswer) -> str:
    # Scanners report a measured field, such as 1.494 T or 2.89 T, as well as the nominal one.
    tesla = answer.field_strength_t
    field = tesla and f"{round(tesla * 2) / 2 if tesla > 1.3 else round(tesla, 2):g} T"
    manufacturer = answer.manufacturer and answer.manufacturer.upper()
    return " ".join(filter(None, (manufacturer, answer.scanner_model, field or None)))


@cache
def _format_sequences(sequence_bits: int) -> str:
    return " + ".join(name for name, bit in SEQUENCE_BITS.items() if sequence_bits & bit)


@cache
def _format_age(age: int | None) -> str | None:
    return None if age is None else next(name for limit, name in _AGE_GROUPS if age < limit)


_NAME_GETTERS: dict[Dimension, Callable[[ModelAnswer], str | None]] = {
    Dimension.SCANNER: _format_scanner,
    Dimension.SEQUENCE: lambda answer: _format_sequences(answer.sequence_bits or 0),
    Dimension.AGE: lambda answer: _format_age(answer.patient_age),
    Dimension.YEAR: lambda answer: answer.study_date and answer.study_date[:4],
    Dimension.MODEL: lambda answer: f"{answer.method} {answer.model_checksum[:12]} at {answer.threshold}",
}
