import asyncio
import re

import pytest

from brainsieve.api.middleware import MAX_JSON_BYTES, SECURITY_HEADERS
from brainsieve.db.admin import keys
from brainsieve.errors import BrainsieveError
from tests.scanning import write_picture
from tests.serving import get_problem_detail


def list_operations(api):
    paths = api.read("/openapi.json")["paths"]
    return [(method.upper(), re.sub(r"{\w+}", "1", path)) for path in paths for method in paths[path]]


def test_every_route_but_the_probes_needs_a_key(api):
    valid = api.headers["Authorization"]
    routes = list_operations(api)
    del api.headers["Authorization"]
    assert {path for method, path in routes if api.request(method, path).status_code != 401} == {
        "/healthz",
        "/readyz",
    }
    for wrong in ("Bearer", "Bearer bsk_0", valid[:-1], valid.replace("Bearer", "Basic"), b"Bearer \xff"):
        response = api.get("/v1/studies", headers={"Authorization": wrong})
        get_problem_detail(response, 401)
        assert response.headers["WWW-Authenticate"] == "Bearer"


def test_each_role_has_exactly_its_documented_permissions(api):
    routes = list_operations(api)

    def list_forbidden_routes(role):
        headers = api.key(role, role)
        return {route for route in routes if api.request(*route, headers=headers).status_code == 403}

    admin_routes = {("DELETE", "/v1/studies/1"), ("GET", "/v1/audit"), ("POST", "/v1/pacs/1/results")}
    admin_routes |= {("POST", "/v1/labels"), ("DELETE", "/v1/labels/1")}
    admin_routes |= {("GET", "/v1/tombstones"), ("DELETE", "/v1/tombstones/1")}
    admin_routes |= {("POST", "/v1/diagnoses/imports"), ("DELETE", "/v1/diagnoses/imports/1")}
    queries = {("POST", "/v1/export"), ("POST", "/v1/studies/search"), ("POST", "/v1/summary")}
    queries |= {("POST", "/v1/validation"), ("POST", "/v1/validation/report")}
    assert (
        list_forbidden_routes("read")
        == admin_routes | {route for route in routes if route[0] != "GET"} - queries
    )
    assert list_forbidden_routes("submit") == admin_routes
    assert list_forbidden_routes("admin") == set()


def test_a_revoked_key_is_refused_at_once_and_keeps_its_name(any_api):
    api, headers = any_api, any_api.key("ada", "read")
    assert api.get("/v1/me", headers=headers).json() == {"name": "ada", "role": "read"}
    with api.service.engine.begin() as connection:
        keys.revoke_key(connection, "ada")
    get_problem_detail(api.get("/v1/me", headers=headers), 401)
    with pytest.raises(BrainsieveError, match="taken"):
        api.key("ada", "admin")


def test_no_first_key_is_made_once_any_was_even_if_revoked(api):
    with api.service.engine.begin() as connection:
        keys.revoke_key(connection, "root")
        assert keys.create_initial_key(connection) is None


def test_no_secret_is_stored(api):
    secret = api.headers["Authorization"].removeprefix("Bearer bsk_").encode()
    files = [file.read_bytes() for file in api.service.settings.home.glob("*.sqlite*")]
    assert any(b"root" in content for content in files)
    assert not any(secret in content for content in files)


def test_responses_have_security_headers(api):
    foreign = {"Origin": "https://elsewhere.example", "Access-Control-Request-Method": "POST"}
    responses = [
        api.get("/"),
        api.get("/v1/studies", headers=foreign),
        api.get("/v1/studies/1"),
        api.options("/v1/studies", headers=foreign),
        api.get("/v1/studies", headers={"Authorization": ""}),
    ]
    for response in responses:
        assert {name: response.headers[name] for name in SECURITY_HEADERS} == SECURITY_HEADERS
        assert not [name for name in response.headers if name.startswith(("access-control", "set-cookie"))]
    assert "://" not in api.get("/docs").text


def send_unbounded_body(api, path, headers):
    """Send an unbounded body over ASGI. Return the status and the number of bytes consumed."""
    opening = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n'
    consumed_chunks, sent = [], []

    async def receive():
        consumed_chunks.append(b"x" * 1000 if consumed_chunks else opening)
        return {"type": "http.request", "body": consumed_chunks[-1], "more_body": True}

    async def send(message):
        sent.append(message)

    headers = {"Content-Type": "multipart/form-data; boundary=b", **headers}
    raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": raw}
    asyncio.run(api.app(scope, receive, send))
    return sent[0]["status"], sum(map(len, consumed_chunks))


def test_a_body_is_read_only_for_a_submitter_and_only_up_to_the_limit(start_api):
    api = start_api(max_upload_mb=0.05)
    submitter = api.key("submitter", "submit")
    assert send_unbounded_body(api, "/v1/studies", {}) == (401, 0)
    assert send_unbounded_body(api, "/v1/studies", api.key("reader", "read")) == (403, 0)
    assert send_unbounded_body(api, "/v1/studies", submitter | {"Content-Length": "60000"}) == (413, 0)
    assert send_unbounded_body(api, "/v1/studies", submitter) == (413, pytest.approx(55_000, abs=1000))
    assert send_unbounded_body(api, "/v1/batches", submitter) == (
        413,
        pytest.approx(MAX_JSON_BYTES, abs=1000),
    )
    assert "0.05 MB" in get_problem_detail(
        api.post("/v1/studies", files={"file": ("a.png", bytes(60_000))}), 413
    )
    assert api.stored("uploads") == []
    assert api.upload("a.png", bytes(50_000))["status"] == "queued"


def test_paths_outside_the_roots_are_refused_whether_or_not_they_exist(api, tmp_path):
    root, secret = api.archive, write_picture(tmp_path / "archive-private" / "secret.png", 1)
    (root / "folder-link").symlink_to(secret.parent)
    (root / "file-link.png").symlink_to(secret)
    (root / "dangling").symlink_to(tmp_path / "nothing")
    (root / "deep").symlink_to(tmp_path / "home")
    outside = [
        *(secret, secret.parent, tmp_path, tmp_path / "nothing"),
        *(root / name for name in ("folder-link", "folder-link/secret.png", "file-link.png", "dangling")),
        *(f"{root}/../archive-private", f"{root}/missing/../../archive-private", f"{root}/deep/.."),
        *(f"{scheme}://{secret}" for scheme in ("file", "FILE", "local", "simplecache::file")),
        *(f"zip://{root}::{secret}", f"memory://{root}", "pacs://main/accessions/1", "file://", "~", "."),
    ]
    for path in outside:
        answer = api.post("/v1/batches", json={"paths": [str(root), str(path)]})
        assert get_problem_detail(answer, 403) == "paths.1 is outside the archive roots", path
    assert "no such file" in get_problem_detail(
        api.post("/v1/batches", json={"paths": [f"{root}/missing"]}), 422
    )
    assert api.read("/v1/batches")["items"] == []


def test_symlinks_found_during_a_scan_are_confined_to_the_roots(api, tmp_path):
    write_picture(api.archive / "inside.png", 1)
    (api.archive / "link").symlink_to(write_picture(tmp_path / "private" / "secret.png", 2).parent)
    batch_id = api.scan()
    assert api.names() == ["inside.png"]
    assert "leaves the archive roots" in api.read(f"/v1/batches/{batch_id}/ignored")["items"][0]["reason"]


def test_without_roots_no_path_is_read(start_api):
    api = start_api(archive_roots=[])
    assert "BRAINSIEVE_ARCHIVE_ROOTS" in get_problem_detail(
        api.post("/v1/batches", json={"paths": [str(api.archive)]}), 403
    )


def test_a_root_on_s3_is_a_directory_and_not_a_prefix(start_api, s3_server, s3_url, tmp_path):
    for seed, name in enumerate(("mri/open.png", "mri-private/secret.png")):
        s3_server.filesystem().pipe_file(
            f"{s3_url}/{name}", write_picture(tmp_path / name, seed, True).read_bytes()
        )
    api = start_api(archive_roots=[f"{s3_url}/mri"], artifact_url=f"{s3_url}/artifacts")
    for path in ("", "/mri-private", "/mri/../mri-private", "/mri//../mri-private", f"/mri::{s3_url}"):
        get_problem_detail(api.post("/v1/batches", json={"paths": [s3_url + path]}), 403)
    for path in ("/mri/%2e%2e/mri-private/secret.png", "/mri/..\\mri-private/secret.png"):
        assert api.post("/v1/batches", json={"paths": [s3_url + path]}).status_code in (403, 422)

    api.scan(f"{s3_url}/mri")
    [study] = api.studies()
    assert api.get(f"/v1/studies/{study['id']}/mask").content.startswith(b"\x89PNG")
    assert s3_server.filesystem().du(f"{s3_url}/artifacts/studies") > 0
    api.delete(f"/v1/studies/{study['id']}").raise_for_status()
    assert s3_server.filesystem().du(f"{s3_url}/artifacts/studies") == 0
