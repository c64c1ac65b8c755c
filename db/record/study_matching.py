"""Applies `brainsieve.ingest.matching.group_studies` to the record. Write only under `DISCOVERY_LOCK`.

New DICOM parts are grouped together with all related stored ones, so the order of arrival does not matter.
A stored study may thereby be split, but two are never merged: each has its own id and history.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import batched

from sqlalchemy import Connection, and_, func, select, update

from brainsieve.db import tables
from brainsieve.db.engine import upsert
from brainsieve.db.record import file_index, references
from brainsieve.db.record.counters import update_counters
from brainsieve.db.record.patient_matching import build_claims, reconcile_patients
from brainsieve.db.record.studies import MAX_STUDIES_PER_QUERY, add_aliases
from brainsieve.db.rows import StudyRecord
from brainsieve.db.tables import analyses, studies, study_keys, study_profiles
from brainsieve.ingest import Part, identity, matching
from brainsieve.ingest.profiles import (
    PixelSample,
    Profile,
    build_profile,
    compare_pixels,
)
from brainsieve.ingest.records import group_by
from brainsieve.schema.findings import NO_TUMOR, ScanFacts


class Match(IntEnum):
    """How closely a part matches a study in the record."""

    NONE = 0
    EXAMINATION = 1  # it would join one, under another study UID or patient ID
    IDENTIFIERS = 2  # it would join one that has its study UID and patient ID
    FILES = 3  # it is a copy or a new version of such a study's files


@dataclass(frozen=True)
class MovedPart:
    """A stored part at `source` that turned out to belong to another study."""

    source: str
    old_key: str
    new_key: str


@dataclass(frozen=True)
class Resolution:
    """`keys` has the study key of each DICOM part, by its index. Pass `profiles` to `store_profiles`."""

    keys: dict[int, str] = field(default_factory=dict)
    profiles: dict[str, list[Profile]] = field(default_factory=dict)
    moved: list[MovedPart] = field(default_factory=list)


@dataclass(frozen=True)
class _Member:
    """A profile of the study with `key`, or of the new part at `new_index`. A stored part has a `part_id`."""

    profile: Profile
    key: str | None = None
    part: Part | None = None
    part_id: int | None = None
    new_index: int | None = None

    @property
    def is_departed(self) -> bool:
        return self.part_id is None and self.new_index is None


def resolve_dicom_parts(
    connection: Connection, parts: Sequence[Part], dropped: Sequence[Part], is_reserved: Callable[[str], bool]
) -> Resolution:
    """Find the study of each new DICOM part, and move the stored parts that they show to be misplaced.

    `dropped` are the parts that this transaction has deleted. No new study gets a key that `is_reserved`.
    """
    groups, related = _group_with_record(connection, parts, dropped)
    keys_by_group = _assign_stored_keys(connection, groups, related)
    resolution = Resolution()

    used_keys = related.keys() | {key for keys in keys_by_group for key in keys}

    def is_used(key: str) -> bool:
        return key in used_keys or is_reserved(key)

    for group, keys in zip(groups, keys_by_group, strict=True):
        if not keys and all(member.is_departed for member in group):
            continue
        if not keys:
            keys = [matching.derive_study_key([member.profile for member in group], is_used)]
            used_keys.update(keys)
        key_by_claim = {member.profile.claimed_key: member.key for member in group if member.key in keys}
        for member in group:
            key = member.key if member.key in keys else key_by_claim.get(member.profile.claimed_key)
            key = key or keys[0]
            resolution.profiles.setdefault(key, []).append(member.profile)
            if member.new_index is not None:
                resolution.keys[member.new_index] = key
            elif member.part and member.key and member.part_id is not None and key != member.key:
                connection.execute(update(tables.parts).filter_by(id=member.part_id).values(key=key))
                resolution.moved.append(MovedPart(member.part.source, member.key, key))
    aliases = {
        profile.claimed_key: key
        for key, profiles in resolution.profiles.items()
        if len({profile.study_uid for profile in profiles}) > 1
        for profile in profiles
    }
    add_aliases(connection, aliases)
    return resolution


def match_parts(connection: Connection, parts: Sequence[Part], dropped: Sequence[Part] = ()) -> list[Match]:
    """Return how each of the DICOM `parts` matches the record; `Match.NONE` for any other part."""
    matches = [Match.NONE] * len(parts)
    groups, related = _group_with_record(connection, parts, dropped)
    for group in groups:
        stored = [member.profile for member in group if member.key in related]
        for member in group:
            if member.new_index is not None and stored:
                matches[member.new_index] = max(_match_profiles(member.profile, other) for other in stored)
    return matches


def store_profiles(connection: Connection, profiles: Mapping[str, Sequence[Profile]]) -> None:
    """Replace the stored profiles of studies, by key. Of those at one path, the last takes precedence."""
    if rows := [
        {"study_id": id_, "profiles": [profile.to_json() for profile in _condense_profiles(profiles[key])]}
        for chunk in batched(profiles, MAX_STUDIES_PER_QUERY, strict=False)
        for id_, key in connection.execute(select(*studies.c["id", "key"]).where(studies.c.key.in_(chunk)))
    ]:
        statement = upsert(connection, study_profiles)
        updated_columns = {"profiles": statement.excluded.profiles}
        connection.execute(
            statement.on_conflict_do_update(index_elements=["study_id"], set_=updated_columns), rows
        )


def load_profiles(connection: Connection, keys: Collection[str]) -> dict[str, list[Profile]]:
    """Return the stored profiles of the studies with `keys`, by key."""
    query = select(studies.c.key, study_profiles.c.profiles).join_from(studies, study_profiles)
    return {
        row.key: list(map(Profile.from_json, row.profiles))
        for chunk in batched(keys, MAX_STUDIES_PER_QUERY, strict=False)
        for row in connection.execute(query.where(studies.c.key.in_(chunk)))
    }


def find_pacs_samples(connection: Connection, part: Part) -> tuple[list[PixelSample], bool]:
    """Return the samples with which the newly listed PACS `part` must agree, and whether they are its own.

    They are its own if the PACS listed it before with the same demographics, and has only added series since.
    """
    if (profile := build_profile(part)) is None:
        return [], False
    members, _ = _load_related(connection, [profile], ())
    for member in members:
        if (
            member.part is not None
            and (member.part.source, member.profile.demographics) == (part.source, profile.demographics)
            and identity.collect_identities([member.part]) <= identity.collect_identities([part])
        ):
            own = [other.profile for other in members if other.key == member.key]
            return [sample for other in own if other.path == profile.path for sample in other.samples], True
    namesakes = [member.profile for member in members if member.profile.study_uid == profile.study_uid]
    return [sample for other in namesakes for sample in other.samples], False


def add_retrieved_samples(
    connection: Connection, part: Part, samples: Sequence[PixelSample], facts: ScanFacts
) -> bool:
    """Store the `samples` of the images that a PACS sent for the stored `part`, and the patient's `facts`.

    If they contradict its study, delete the part instead, so that the next scan finds a second study, and
    return False.
    """
    if (listed := build_profile(part)) is None:
        return True
    retrieved = replace(listed, samples=tuple(samples))
    stored = load_profiles(connection, [part.key]).get(part.key, [])
    same_uid = [profile for profile in stored if profile.study_uid == retrieved.study_uid]
    if any(compare_pixels(profile, retrieved) is False for profile in same_uid):
        file_index.delete_parts(connection, part.key, part.source)
        return False
    store_profiles(connection, {part.key: [*stored, retrieved]})
    names = ("patient_sex", "patient_age")  # which a listing may lack
    demographics = {name: func.coalesce(studies.c[name], getattr(facts, name)) for name in names}
    connection.execute(update(studies).filter_by(key=part.key).values(demographics))
    reconcile_patients(connection, [(listed.study_uid, listed.patient_id)])
    with update_counters(connection) as counters:  # the study may have moved to another patient
        study_ids = connection.scalars(select(studies.c.id).filter_by(key=part.key)).all()
        references.refresh_for_studies(connection, study_ids, counters)
    return True


def _group_with_record(
    connection: Connection, parts: Sequence[Part], dropped: Sequence[Part]
) -> tuple[list[list[_Member]], dict[str, StudyRecord]]:
    """Return the members of each study, oldest first, and the rows of the related studies by key."""
    new = [
        _Member(profile, part=part, new_index=index)
        for index, part in enumerate(parts)
        if (profile := build_profile(part))
    ]
    if not new:
        return [], {}
    stored, related = _load_related(connection, [member.profile for member in new], dropped)
    members = [*stored, *new]
    departed = {index for index, member in enumerate(members) if member.is_departed}
    groups = matching.group_studies([member.profile for member in members], departed)
    return [[members[index] for index in group] for group in groups], related


def _load_related(
    connection: Connection, profiles: Sequence[Profile], dropped: Sequence[Part]
) -> tuple[list[_Member], dict[str, StudyRecord]]:
    """Return the members of the studies that `profiles` may belong to, and those studies' rows by key."""
    related = {study.key: study for study in _find_related_studies(connection, profiles)}
    keys = related.keys() | {profile.claimed_key for profile in profiles}
    current = [
        _Member(profile, part.key, part, part_id)
        for chunk in batched(keys, MAX_STUDIES_PER_QUERY, strict=False)
        for part_id, part in file_index.load_parts_by_id(connection, chunk).items()
        if (profile := build_profile(part))
    ]
    just_dropped = [
        _Member(profile, part.key, part)
        for part in dropped
        if part.key in keys and (profile := build_profile(part))
    ]
    known = {(member.key, member.profile) for member in (*just_dropped, *current)}
    remembered = [
        _Member(profile, key)
        for key, stored in load_profiles(connection, related).items()
        for profile in stored
        if (key, profile) not in known
    ]
    members = [*remembered, *just_dropped, *current]
    for key in sorted(related.keys() - {member.key for member in members}):  # stored by an earlier release
        members.append(_Member(_build_row_profile(related[key]), key))
    return members, related


def _find_related_studies(connection: Connection, profiles: Sequence[Profile]) -> list[StudyRecord]:
    rows: dict[int, StudyRecord] = {}
    query = select(*StudyRecord.get_columns(studies)).where(studies.c.study_uid.is_not(None))
    for chunk in batched(profiles, MAX_STUDIES_PER_QUERY, strict=False):
        keys = {profile.claimed_key for profile in chunk}
        keys.update(connection.scalars(select(study_keys.c.study_key).where(study_keys.c.key.in_(keys))))
        examined = [profile for profile in chunk if profile.examination]
        has_same_day = and_(
            studies.c.patient_id.in_({profile.patient_id for profile in examined}),
            studies.c.study_date.in_({profile.demographics.date for profile in examined}),
        )
        has_same_uid = studies.c.study_uid.in_({profile.study_uid for profile in chunk})
        is_related = studies.c.key.in_(keys) | has_same_uid | has_same_day
        rows |= {row.id: StudyRecord.from_row(row) for row in connection.execute(query.where(is_related))}
    patient_ids = {profile.patient_id for profile in profiles}
    # An anonymiser may give a whole archive one study UID. Other IDs matter only to a part that has none.
    needs_all = None in patient_ids or any(row.patient_id is None for row in rows.values())
    return [rows[id_] for id_ in sorted(rows) if needs_all or rows[id_].patient_id in patient_ids]


def _build_row_profile(study: StudyRecord) -> Profile:
    claims = build_claims(study, "")
    return Profile(claims.study_uid, claims.patient_id, claims.examination, claims.demographics)


def _assign_stored_keys(
    connection: Connection, groups: Sequence[Sequence[_Member]], related: Mapping[str, StudyRecord]
) -> list[list[str]]:
    """Return the keys of the stored studies that each of `groups` continues."""
    indices_by_key: dict[str, dict[int, None]] = defaultdict(dict)
    for index, group in enumerate(groups):
        for key in filter(None, (member.key for member in group)):
            indices_by_key[key][index] = None
    keys_by_group: list[list[str]] = [[] for _ in groups]
    for key in sorted(indices_by_key, key=lambda key: len(indices_by_key[key])):
        indices = sorted(indices_by_key[key], key=lambda index: bool(keys_by_group[index]))
        if len(indices) > 1 and key in related:
            chosen = _choose_continuation(connection, related[key], [groups[index] for index in indices])
            indices = [indices[chosen]]
        keys_by_group[indices[0]].append(key)
    # A study that has neither files nor a result has nothing to lose, so other files may take its place.
    for group, keys in zip(groups, keys_by_group, strict=True):
        if len(keys) == 1 and keys[0] in related and all(member.is_departed for member in group):
            claims = {member.profile.claimed_key for member in group}
            successors = [
                other_keys
                for other, other_keys in zip(groups, keys_by_group, strict=True)
                if not other_keys and any(member.profile.claimed_key in claims for member in other)
            ]
            if successors and _find_analysed_checksums(connection, related[keys[0]].id) is None:
                successors[0].append(keys.pop())
    return keys_by_group


def _choose_continuation(
    connection: Connection, study: StudyRecord, groups: Sequence[Sequence[_Member]]
) -> int:
    """Return the index of the group that keeps the id of a split `study`: that which was analysed."""
    from brainsieve.ingest.dicom.study import list_series_checksums

    analysed = _find_analysed_checksums(connection, study.id) or []

    def measure_continuity(index: int) -> list[bool]:
        checksums = list_series_checksums([member.part for member in groups[index] if member.part])
        has_patient_id = any(member.profile.patient_id == study.patient_id for member in groups[index])
        return [has_patient_id, *(checksum in checksums for checksum in analysed)]

    return max(range(len(groups)), key=measure_continuity)


def _find_analysed_checksums(connection: Connection, study_id: int) -> list[str | None] | None:
    """Return the series checksums of the study's last tumour, else of its last result, else None."""
    query = select(analyses.c.series).filter_by(study_id=study_id, status="done")
    row = connection.execute(
        query.order_by(analyses.c.label == NO_TUMOR, analyses.c.id.desc()).limit(1)
    ).first()
    return None if row is None else [series.get("checksum") for series in row.series or ()]


def _match_profiles(new: Profile, stored: Profile) -> Match:
    if new.claimed_key != stored.claimed_key:
        return Match.EXAMINATION
    return Match.FILES if new.path == stored.path or compare_pixels(new, stored) else Match.IDENTIFIERS


def _condense_profiles(profiles: Iterable[Profile]) -> list[Profile]:
    """Return one profile for each path that has samples, and one for each other set of claims."""
    condensed = []
    for versions in group_by(profiles, lambda profile: (profile.claimed_key, profile.path)).values():
        samples = {sample.key: sample for profile in versions for sample in profile.samples}
        condensed.append(replace(versions[-1], samples=tuple(samples.values())))
    by_content = {profile if profile.samples else replace(profile, path=()): profile for profile in condensed}
    return list(by_content.values())
