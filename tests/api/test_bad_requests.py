"""No request gets a 500, and every answer is as the OpenAPI document says."""

import json
import re
from urllib.parse import quote_from_bytes

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi import checks
from sqlalchemy import create_engine
from sqlalchemy.exc import OperationalError

from brainsieve.api import polling
from brainsieve.api.problems import build_error_response
from tests.scanning import write_pictures
from tests.serving import get_problem_detail

CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
EXAMPLES = 6  # for each operation
EDGE_CASE_VALUES = [
    *(b"", b"\0", b"a\0b", b"\xff", b"\xed\xa0\x80", b"'; --", b"A" * 5000, b"nan", b"inf", b"-1", b"1e999"),
    *(b"%d" % number for number in (2**31, 2**53 - 1, 2**63, 10**400)),
    *(b"__________8", b"f_________8", b"f_gAAAAAAAB__________w", b"=" * 9),  # cursors: -1, the most, NaN
]


@pytest.mark.slow
def test_generated_requests(any_api, monkeypatch):
    api = any_api
    monkeypatch.setattr(polling, "MAX_WAIT_SECONDS", 0)
    write_pictures(api.archive, 4)
    api.scan()
    schema = schemathesis.openapi.from_asgi("/openapi.json", api.app)
    operations = [found.ok() for found in schema.get_all_operations()]
    assert len(operations) > 25
    for operation in sorted(operations, key=lambda operation: operation.method == "delete"):

        @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in GenerationMode))
        def validate_case(case):
            case.call_and_validate(headers={"Authorization": api.headers["Authorization"]}, checks=CHECKS)

        validate_case()


@pytest.mark.slow
def test_edge_case_values_in_every_parameter(any_api, monkeypatch):
    api = any_api
    monkeypatch.setattr(polling, "MAX_WAIT_SECONDS", 0)
    write_pictures(api.archive, 2)
    api.scan()
    urls = set()
    for path, methods in api.read("/openapi.json")["paths"].items():
        for parameter in methods.get("get", {}).get("parameters", ()):
            if path == "/v1/export" and parameter["name"] != "search":
                continue  # its filters are the list's
            for value in map(quote_from_bytes, EDGE_CASE_VALUES):
                places = dict.fromkeys(re.findall(r"{(\w+_id)}", path), 1) | {
                    "number": 0,
                    "tool": "my-unet",
                    "name": "slices.jpg",
                }
                if parameter["in"] == "path":
                    urls.add(path.format(**places | {parameter["name"]: value}))
                else:
                    urls.add(f"{path.format(**places)}?{parameter['name']}={value}")
    urls |= {f"{url}&order=probability" for url in urls if url.startswith("/v1/studies?cursor")}
    assert len(urls) > 500
    assert [url for url in sorted(urls) if api.get(url).status_code >= 500] == []


def test_edge_case_bodies(any_api):
    api = any_api
    api.scan(*write_pictures(api.archive, 1))
    headers = {"Content-Type": "application/json"}
    for text in ("\0", "\ud800", "a" * 300, "a" * 5000):
        for method, path, body in (
            ("POST", "/v1/batches", {"paths": [f"{api.archive}/{text}"]}),
            ("POST", "/v1/batches", {"paths": ["/"], text: 1}),
            ("POST", "/v1/retries", {"reason": text, "batch": 10**30}),
            ("PUT", "/v1/studies/1/verdict", {"decision": "relabelled", "label": text}),
        ):
            get_problem_detail(api.request(method, path, content=json.dumps(body), headers=headers), 422)
    for content in (b"{", b"\xff", b"[" * 100_000, b'{"batch": %b}' % (b"9" * 5000), b'{"batch": NaN}'):
        assert api.post("/v1/retries", content=content, headers=headers).status_code in (400, 422)


def test_edge_case_uploads(any_api, tmp_path):
    api, headers = any_api, {"Content-Type": "multipart/form-data; boundary=b"}
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="%b"\r\n\r\n%b\r\n--b--\r\n'
    names = (b"\0", b"\xff\xfe", b"..", b"a" * 1000, b"*?[a]::b", b"C:\\a\\b.png", b".hidden.png")
    for name, image_path in zip(names, write_pictures(tmp_path, len(names)), strict=True):
        api.post(
            "/v1/studies", content=form % (name, image_path.read_bytes()), headers=headers
        ).raise_for_status()
    for content in (b"", form[:30], form[:-12], b"\xff" * 100):
        assert api.post("/v1/studies", content=content, headers=headers).status_code in (400, 422)
    api.work()
    assert [study["status"] for study in api.studies()] == ["done"] * len(names)


def test_a_full_database_is_told_from_an_unreachable_one():
    with create_engine("sqlite://").connect() as connection, pytest.raises(OperationalError) as full:
        connection.exec_driver_sql("PRAGMA max_page_count = 1")
        connection.exec_driver_sql("CREATE TABLE example (id INTEGER)")
    assert b"disk is full" in build_error_response(full.value).body
    assert b"cannot be reached" in build_error_response(OperationalError("", None, OSError())).body
