"""Rules by tumour type: where it may be named, and how it is segmented."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from brainsieve.errors import BrainsieveError
from brainsieve.models import SHIPPED_MODEL_DIRECTORY
from brainsieve.schema.findings import UNSURE_TYPE, Region

_RARE_ODDS = 0.1


@dataclass(frozen=True)
class TypeRule:
    """A type that is a `mass` is segmented after contrast, without oedema. The fields are the file's keys.

    The type is not named outside `only_in`, if that is set, nor in `never_in`, nor if the study has more
    separate enhancing masses than `most_masses`. In `rare_in` its odds are multiplied by `_RARE_ODDS`.
    """

    mass: bool = False
    only_in: Sequence[Region] = ()
    never_in: Sequence[Region] = ()
    rare_in: Sequence[Region] = ()
    most_masses: int | None = None

    def adjust_share(self, share: float, region: Region | None, mass_count: int) -> float:
        is_misplaced = region is not None and (
            region in self.never_in or region not in (self.only_in or [region])
        )
        if is_misplaced or (self.most_masses is not None and mass_count > self.most_masses):
            return 0
        return _RARE_ODDS * share / (_RARE_ODDS * share + 1 - share) if region in self.rare_in else share


def apply_rules(
    shares: Mapping[str, float], rules: Mapping[str, TypeRule], region: Region | None, mass_count: int
) -> dict[str, float]:
    """The share that a rule removes from a type goes to `tumor`, and not to the other named types."""
    adjusted = {
        name: rules.get(name, TypeRule()).adjust_share(share, region, mass_count)
        for name, share in shares.items()
        if name != UNSURE_TYPE
    }
    return adjusted | {UNSURE_TYPE: max(0, 1 - sum(adjusted.values()))}


def read_rules(file: Path = SHIPPED_MODEL_DIRECTORY / "rules.json") -> dict[str, TypeRule]:
    from pydantic import TypeAdapter, ValidationError

    try:
        rules = TypeAdapter(dict[str, TypeRule]).validate_json(file.read_bytes(), extra="forbid")
    except ValidationError as error:
        problem = error.errors()[0]
        raise BrainsieveError(f"{file}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from error
    return {name.lower(): rule for name, rule in rules.items()}
