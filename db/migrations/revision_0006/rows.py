"""Copies the rows of revision 0005, in which a study had a row for each model, into the new tables.

Rows of one examination become one study. It keeps the id of its current analysis, and the other ids lead to
it. The temporary table `moves` has each old row's study.
"""

import hashlib
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from alembic import op

from brainsieve.db.migrations.revision_0006.schema import LESIONS, is_sqlite

_PAGE = 5000
_SEQUENCES = ("flair", "t1c", "t2", "t1", "unknown")
_IS_FLAGGED = "CASE WHEN s.label != 'no_tumor' THEN 1 ELSE 0 END"
_IS_UNOPENED_UPLOAD = """
    s.key IS NULL AND s.status IN ('queued', 'running')
    AND s.id IN (SELECT promised_id FROM batches WHERE promised_id IS NOT NULL)
"""
_RESULT = """
    probabilities tumor_area_px image_area_px tumor_area_mm2 tumor_volume_ml psnr mse key_slice folder series
    notes seconds features caution core_volume_ml enhancing_volume_ml edema_volume_ml other_findings
""".split()  # noqa: SIM905


def copy() -> None:
    last_id = _last_id("old_studies")
    _read_volume_parts()
    _group_studies()
    _copy_studies()
    _copy_analyses()
    _copy_lesions()
    _copy_locations_and_reviews()
    _copy_uploads(last_id)
    _copy_jobs()
    _count()
    _continue_ids("studies", max(last_id, _scalar("SELECT max(id) FROM uploads") or 0))
    _continue_ids("analyses", last_id)
    _continue_ids("jobs", _last_id("old_jobs"))
    op.execute("DROP TABLE moves")
    op.execute("DROP TABLE roots")


def _read_volume_parts() -> None:
    """Note the key of each volume file, and in `roots` the data set of each case with a patient ID."""
    op.execute("CREATE TEMPORARY TABLE roots (key text PRIMARY KEY, namespace text)")
    for page in _pages("parts", "key, patient_id, payload", "study_uid IS NULL"):
        keys, roots = [], []
        for _, key, patient_id, packed in page:
            if (payload := json.loads(zlib.decompress(packed)))["kind"] != "volume":
                continue
            files = [(url, member or "", sha256) for _, (url, _, member, _), sha256, *_ in payload["images"]]
            keys += [{"a": _digest(*file), "b": key} for file in files]
            if patient_id:
                root = re.split(rf"/{re.escape(patient_id)}[/_]", "/".join(files[0][:2]))[0]
                roots.append({"a": key, "b": f"root:{_digest(root)}"})
        _each("INSERT INTO study_keys VALUES (:a, :b) ON CONFLICT DO NOTHING", keys)
        _each("INSERT INTO roots VALUES (:a, :b) ON CONFLICT DO NOTHING", roots)


def _group_studies() -> None:
    """The current analysis is the latest result. Where one UID had several keys, a tumour goes first."""
    pacs = f"substr(s.source, 1, 6 + {_position()}(substr(s.source, 8) || '/', '/'))"
    op.execute(f"""
        CREATE TEMPORARY TABLE moves AS
        SELECT id, namespace, first_value(id) OVER (
            PARTITION BY examination ORDER BY is_done DESC, age, is_flagged DESC, ended DESC, id DESC
        ) AS study_id
        FROM (
            SELECT s.id, s.status = 'done' AS is_done, {_IS_FLAGGED} AS is_flagged,
                coalesce(s.finished_at, s.created_at) AS ended,
                coalesce(s.study_uid || ' ' || coalesce(s.patient_id, ''), s.key, CAST(s.id AS text))
                    AS examination,
                row_number() OVER (
                    PARTITION BY s.key
                    ORDER BY s.status = 'done' DESC, coalesce(s.finished_at, s.created_at) DESC, s.id DESC
                ) AS age,
                CASE WHEN s.issuer != '' THEN s.issuer
                     WHEN substr(s.source, 1, 7) = 'pacs://' THEN {pacs}
                     ELSE coalesce(roots.namespace, '') END AS namespace
            FROM old_studies s LEFT JOIN roots ON roots.key = s.key
            WHERE NOT ({_IS_UNOPENED_UPLOAD})
        ) AS ranked
    """)
    op.execute("CREATE UNIQUE INDEX moves_id ON moves (id)")
    if not is_sqlite():
        op.execute("ANALYZE moves")


def _copy_studies() -> None:
    kept = "old_studies s JOIN moves m ON m.id = s.id AND m.study_id = s.id"
    # Pseudonyms stay as they were, but that of an ID which several data sets share stays with the first.
    op.execute(f"""
        INSERT INTO patients (namespace, identifier, pseudonym_namespace)
        SELECT m.namespace, s.patient_id, CASE
            WHEN max(s.issuer) != '' OR m.namespace = '' THEN NULL
            WHEN max(s.study_uid) IS NOT NULL THEN ''
            WHEN min(s.id) = min(min(s.id)) OVER (PARTITION BY s.patient_id, max(s.study_uid) IS NULL) THEN ''
        END
        FROM {kept} WHERE s.patient_id != '' GROUP BY s.patient_id, m.namespace ORDER BY min(s.id)
    """)
    facts = ["id", "key", "shard", "source", "study_uid", "patient_id", "issuer", "accession", "study_date"]
    name = "coalesce(CASE WHEN s.study_uid IS NULL THEN s.description END, s.source)"
    after_last_slash = f"substr({name}, length(rtrim({name}, replace({name}, '/', ''))) + 1)"
    op.execute(f"""
        INSERT INTO studies ({", ".join(facts)}, description, file_name, patient, version, flagged_series)
        SELECT {_of("s", facts)}, s.description, {after_last_slash}, p.id, 0, CASE
            WHEN s.label IS NULL THEN s.flagged_series
            WHEN s.label != 'no_tumor' THEN (SELECT series FROM results WHERE study_id = s.id)
        END
        FROM {kept} LEFT JOIN patients p ON p.identifier = s.patient_id AND p.namespace = m.namespace
        ORDER BY s.id
    """)
    merged = "old_studies s JOIN moves m ON m.id = s.id JOIN studies n ON n.id = m.study_id AND n.id != s.id"
    op.execute(f"INSERT INTO former_ids SELECT s.id, n.id, s.batch_id FROM {merged}")
    rekeyed = _run(f"SELECT DISTINCT s.key AS old, n.key AS new FROM {merged} WHERE s.key != n.key")
    _each("UPDATE parts SET key = :new WHERE key = :old", [row._asdict() for row in rekeyed])


def _copy_analyses() -> None:
    own = ["id", "batch_id", "cause", "reason", "attempts", "fingerprint", "incomplete", "created_at"]
    own += ["finished_at", "method", "model_checksum", "label", "tumor_probability"]
    names = (
        f"substr(r.{mask}, {_position()}(r.{mask}, r.folder || '/') + length(r.folder) + 1)"
        for mask in ("mask", "parts_mask")
    )
    has = {name: f"""CAST(r.series AS text) LIKE '%"sequence": "{name}"%'""" for name in _SEQUENCES}
    bits = " + ".join(f"CASE WHEN {has[name]} THEN {1 << n} ELSE 0 END" for n, name in enumerate(_SEQUENCES))
    listed = " || ".join(f"""CASE WHEN {has[name]} THEN '"{name}", ' ELSE '' END""" for name in _SEQUENCES)
    op.execute(f"""
        INSERT INTO analyses (
            {", ".join([*own, *_RESULT])}, mask, parts_mask, sequence_bits, sequences,
            study_id, is_current, is_copy, status, threshold, pipeline_version, models
        )
        SELECT {_of("s", own)}, {_of("r", _RESULT)}, {", ".join(names)}, nullif({bits}, 0),
            CASE WHEN s.status = 'done' THEN json('[' || rtrim({listed}, ', ') || ']') END,
            m.study_id, m.study_id = s.id, false, replace(s.status, 'running', 'queued'), 0.5, '0.1.0',
            {"json_object" if is_sqlite() else "json_build_object"}(s.method, s.model_checksum)
        FROM old_studies s JOIN moves m ON m.id = s.id LEFT JOIN results r ON r.study_id = s.id
        ORDER BY s.id
    """)
    sources = "SELECT parts.source FROM parts JOIN studies USING (key) WHERE studies.id = :study"
    columns = "(SELECT study_id FROM moves WHERE moves.id = old_studies.id), CAST(superseded AS text)"
    for page in _pages("old_studies", columns, "superseded IS NOT NULL"):
        for id_, study_id, superseded in page:
            read = {source for (source,) in _run(sources, study=study_id)} - set(json.loads(superseded))
            _set_json("analyses", "sources", id_, sorted(read))


def _copy_lesions() -> None:
    blank = dict.fromkeys(LESIONS.c.keys()) | {"series": 0}
    for page in _pages("results", "CAST(lesions AS text)", "label != 'no_tumor'", key="study_id"):
        if rows := [
            blank | lesion | {"analysis_id": id_, "number": number}
            for id_, lesions in page
            for number, lesion in enumerate(json.loads(lesions))
        ]:
            op.get_bind().execute(LESIONS.insert(), rows)


def _copy_locations_and_reviews() -> None:
    # A batch that had one examination under two keys keeps the current one.
    op.execute("""
        INSERT INTO locations (batch_id, study_id, analysis_id, sources, patient_id, description, reused)
        SELECT b.batch_id, m.study_id, s.id, b.sources, s.patient_id, s.description, false
        FROM members b JOIN moves m ON m.id = b.study_id JOIN old_studies s ON s.id = m.id
        WHERE true ORDER BY m.id != m.study_id, b.batch_id, m.study_id
        ON CONFLICT DO NOTHING
    """)
    op.execute("""
        INSERT INTO reviews
            (study_id, analysis_id, action, actor, recorded_at, decision, label, reviewer, reviewed_at)
        SELECT m.study_id, m.id, 'gave', reviewer, reviewed_at, decision, label, reviewer, reviewed_at
        FROM verdicts v JOIN moves m ON m.id = v.study_id ORDER BY reviewed_at, m.id
    """)


def _copy_uploads(last_id: int) -> None:
    """An upload keeps the id that its sender was given, unless that was of an earlier upload's study."""
    name = "json_extract(b.sources, '$[0]')" if is_sqlite() else "b.sources ->> 0"
    op.execute(f"""
        INSERT INTO uploads (id, batch_id, study_id, name, folder, created_at)
        SELECT CASE WHEN earlier.id < b.id THEN {last_id} + b.id ELSE b.promised_id END, b.id,
            CASE WHEN s.id IS NULL OR m.id IS NOT NULL THEN coalesce(m.study_id, b.promised_id) END,
            {name}, b.upload, b.created_at
        FROM batches b
        LEFT JOIN (SELECT answer_id, min(id) AS id FROM batches GROUP BY answer_id) AS earlier
            ON earlier.answer_id = b.promised_id
        LEFT JOIN old_studies s ON s.id = b.promised_id
        LEFT JOIN moves m ON m.id = coalesce(s.id, b.answer_id)
        WHERE b.promised_id IS NOT NULL
    """)
    # An upload's index was known by its whole path, which changes when the store is moved.
    stored = {name for (name,) in _run("SELECT folder || '/' || name FROM uploads WHERE folder IS NOT NULL")}
    urls = [*_run("SELECT index_id, source FROM parts WHERE source LIKE '%/uploads/%'")]
    files = "CAST(ignored AS text)"
    for id_, ignored in _run(f"SELECT id, {files} FROM file_indexes WHERE {files} LIKE '%/uploads/%'"):
        urls.append((id_, json.loads(ignored)[0][0]))
    names = {id_: found[1] for id_, url in urls if (found := re.search(r"/(uploads/\w{32}/[^/]+)", url))}
    _each(
        "UPDATE file_indexes SET place = :place, upload = :name WHERE id = :id",
        [{"id": id_, "name": name, "place": _digest(name)} for id_, name in names.items() if name in stored],
    )


def _copy_jobs() -> None:
    """Studies under way start again."""
    attempt = "'studies/' || (study_id / 1000) || '/' || study_id || '/' || id || '-' || turn"
    op.execute(f"""
        INSERT INTO pending_deletions (folder, due) SELECT coalesce(folder, {attempt}), 0 FROM old_jobs
        WHERE NOT is_shard AND (folder IS NOT NULL OR state = 'running')
    """)
    op.execute("""
        INSERT INTO jobs (
            id, batch_id, analysis_id, is_shard, stage, state, priority, backoff, fencing_token, failures,
            last_error, payload
        )
        SELECT j.id, batch_id, m.id, is_shard, CASE WHEN is_shard THEN 'discover' ELSE 'segment' END,
            'waiting', priority, 1, turn, failures, trouble, CASE WHEN is_shard THEN payload ELSE '{}' END
        FROM old_jobs j LEFT JOIN moves m ON m.id = j.study_id
    """)
    for table, column in (("jobs", "payload"), ("studies", "shard")):
        text = f"CAST({column} AS text)"
        for id_, shard in _run(f"""SELECT id, {text} FROM {table} WHERE {text} LIKE '%"surveys":%'"""):
            renamed = {key.replace("surveys", "indexes"): value for key, value in json.loads(shard).items()}
            _set_json(table, column, id_, renamed)


def _count() -> None:
    """Batch 0 stands for all current analyses. An upload that is not yet opened counts as one study."""
    op.execute("DELETE FROM counters WHERE kind NOT IN ('ignored', 'reused')")
    bucket = "replace(a.status, 'queued', 'open') AS kind, coalesce(a.label, a.cause, '') AS detail"
    op.execute(f"""
        INSERT INTO counters (batch_id, kind, detail, stripe, amount)
        SELECT batch_id, kind, CASE WHEN kind = 'open' THEN '' ELSE detail END, 0, count(*) FROM (
            SELECT l.batch_id, {bucket} FROM locations l JOIN analyses a ON a.id = l.analysis_id
            UNION ALL SELECT 0, {bucket} FROM analyses a WHERE is_current
            UNION ALL SELECT 0, 'release', '0.1.0' FROM analyses WHERE is_current AND status = 'done'
            UNION ALL SELECT batch_id, 'open', '' FROM uploads WHERE study_id IS NULL
            UNION ALL SELECT 0, 'open', '' FROM uploads WHERE study_id IS NULL
        ) AS counted GROUP BY 1, 2, 3
    """)


def _last_id(table: str) -> int:
    """The highest id that a table has given, even to a row that is gone."""
    if is_sqlite():
        return int(_scalar(f"SELECT seq FROM sqlite_sequence WHERE name = '{table}'") or 0)
    return int(_scalar(f"SELECT CASE WHEN is_called THEN last_value ELSE 0 END FROM {table}_id_seq"))


def _continue_ids(table: str, last_id: int) -> None:
    if is_sqlite():
        op.execute(f"DELETE FROM sqlite_sequence WHERE name = '{table}'")
        op.execute(f"INSERT INTO sqlite_sequence VALUES ('{table}', {last_id})")
    else:
        op.execute(f"SELECT setval('{table}_id_seq', {last_id + 1}, false)")


def _pages(table: str, columns: str, condition: str, key: str = "id") -> Iterator[Sequence[Any]]:
    """Rows of `key` and `columns`."""
    query = f"SELECT {key}, {columns} FROM {table} WHERE {condition} AND {key} > :after"
    after = 0
    while page := _run(f"{query} ORDER BY {key} LIMIT {_PAGE}", after=after):
        yield page
        after = page[-1][0]


def _set_json(table: str, column: str, id_: int, value: Any) -> None:
    target = sa.table(table, sa.column("id"), sa.column(column, sa.JSON))
    op.execute(target.update().where(target.c.id == id_).values({column: value}))


def _run(query: str, **values: Any) -> Sequence[Any]:
    return op.get_bind().execute(sa.text(query), values).all()


def _scalar(query: str) -> Any:
    return op.get_bind().scalar(sa.text(query))


def _each(statement: str, rows: list[dict[str, Any]]) -> None:
    if rows:
        op.get_bind().execute(sa.text(statement), rows)


def _of(alias: str, columns: Sequence[str]) -> str:
    return ", ".join(f"{alias}.{column}" for column in columns)


def _position() -> str:
    return "instr" if is_sqlite() else "strpos"


def _digest(*words: str) -> str:
    return hashlib.sha256("\0".join(words).encode(errors="surrogatepass")).hexdigest()
