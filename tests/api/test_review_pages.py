"""The review pages in Chromium, on a real `brainsieve serve` with its worker."""

import csv
import re
import zipfile
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect
from sqlalchemy import update

from brainsieve.db.admin import keys
from brainsieve.db.tables import analyses, reviews
from brainsieve.demo.archive import write_nifti
from brainsieve.demo.dicom import write_series
from brainsieve.demo.heads import make_head
from brainsieve.models import load_model
from brainsieve.service.context import Service
from brainsieve.service.submit import submit_paths
from brainsieve.settings import Settings
from tests.browser import (
    AMBER_PIXELS,
    copy_study,
    expect_study_shown,
    get_worklist_rows,
    open_browser,
    open_checked_page,
    sign_in,
    withdraw_all_verdicts,
)
from tests.scanning import count
from tests.servers import Site

MARKUP = "<img src=x onerror=alert(1)>"
METHOD = ("--method", "entropy-hu")
# Set in SQL after the scan, so that the tests hold whatever the model makes of these heads. All have a
# tumour, so the one that is called clear has a candidate outline to hide.
FINDINGS = {"ACC-1": ("glioma", 0.97), "ACC-2": ("meningioma", 0.8), "ACC-3": ("no_tumor", 0.2)}


def make_tumor_head(seed):
    return make_head(seed, tumor="glioma", shape=(20, 112, 112))[0]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    directory = tmp_path_factory.mktemp("review")
    archive = directory / "archive"
    for seed, accession in enumerate(FINDINGS):
        tags = {"AccessionNumber": accession, "PatientID": f"P-{seed}"}
        if accession == "ACC-2":
            tags |= {"PatientID": MARKUP, "StudyDescription": MARKUP, "SeriesDescription": f"FLAIR {MARKUP}"}
        write_series(make_tumor_head(seed), archive / MARKUP / accession, **tags)
    write_series(make_tumor_head(3), archive / MARKUP / "ct", Modality="CT", AccessionNumber="ACC-CT")
    (archive / MARKUP / f"{MARKUP}.png").write_bytes(b"\x89PNG\r\n\x1a\n cut short")

    with Site(directory / "site", BRAINSIEVE_ARCHIVE_ROOTS=archive) as site:
        found = site.scan(archive / MARKUP, *METHOD, "--report", directory / "report.html")
        ids = {study["accession"]: study["id"] for study in found}
        core = Service(Settings(home=site.home))
        engine = core.engine
        with engine.begin() as connection:
            for accession, (label, probability) in FINDINGS.items():
                finding = update(analyses).values(label=label, tumor_probability=probability)
                connection.execute(finding.where(analyses.c.study_id == ids[accession]))
            secrets = {role: keys.create_key(connection, f"{role}-key", role) for role in ("read", "submit")}
        yield SimpleNamespace(
            url=site.serve(*METHOD).url,
            keys=secrets,
            core=core,
            engine=engine,
            archive=archive,
            report=directory / "report.html",
            ids=ids,
        )
        engine.dispose()


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def blank_page(browser, service):
    """A page to which the sources seem gone, so that it shows the stored previews."""
    withdraw_all_verdicts(service.engine)
    with open_checked_page(browser, service.url, service.report.as_uri()) as page:
        page.route("**/series/*", lambda route: route.fulfill(status=409, json={"detail": "it is gone"}))
        yield page


@pytest.fixture
def page(blank_page, service):
    """Signed in, on the worklist of the first scan, with its first study in view."""
    sign_in(blank_page, f"{service.url}/#/worklist?batch=1", service.keys["submit"])
    expect_study_shown(blank_page, "ACC-1")
    return blank_page


def drop_files(page, *files):
    transfer = page.evaluate_handle(
        """files => {
          const transfer = new DataTransfer();
          for (const [name, text] of files) transfer.items.add(new File([text], name));
          return transfer;
        }""",
        [list(file) for file in files],
    )
    page.dispatch_event("body", "dragover", {"dataTransfer": transfer})
    expect(page.locator("#drop")).to_be_visible()
    page.dispatch_event("body", "drop", {"dataTransfer": transfer})


def test_a_wrong_key_is_refused_and_a_revoked_one_signed_out(blank_page, service):
    page = blank_page
    page.goto(service.url)
    page.get_by_label("Key", exact=True).fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert").first).to_have_text("The key is unknown or revoked")

    with service.engine.begin() as connection:
        key = keys.create_key(connection, "leaving", "submit")
    sign_in(page, service.url, key)
    expect(page.locator("#slice")).to_be_visible()
    expect_study_shown(page, "ACC-1")
    assert not page.context.cookies()
    held_routes = []
    page.route("**/verdict?*", lambda route: held_routes.append(route))
    with page.expect_request("**/verdict?*"):
        page.keyboard.press("c")
    with service.engine.begin() as connection:
        keys.revoke_key(connection, "leaving")
    page.dispatch_event("body", "visibilitychange")  # checks the key, before the verdict reaches the server
    expect(page.locator("#app")).to_be_hidden()
    held_routes[0].continue_()
    expect(page.locator("#sign-in-error")).to_have_text(
        "Your key was revoked. Your last change was not saved."
    )
    assert "ACC-1" not in page.content()


def test_a_study_is_scrolled_through_with_its_outline_on_or_off(page):
    expect(get_worklist_rows(page)).to_contain_text(["97%", "80%", "20%"])
    expect(page.locator("#letters")).to_have_text("ALPR")
    expect(page.locator("#steps figcaption")).to_have_text(["Original", "Denoised", "Segmented", "Extracted"])
    expect(page.locator("#facts")).to_contain_text(
        re.compile(r"Tumour volume[\d.]+ mL.*FLAIR by its description")
    )
    image, position = page.locator("#slice"), page.locator("#slice-position span").first
    assert image.evaluate(AMBER_PIXELS) > 100
    page.keyboard.press("o")
    assert image.evaluate(AMBER_PIXELS) == 0

    key = int(position.inner_text().split()[1])
    before = image.evaluate("canvas => canvas.toDataURL()")
    page.keyboard.press("ArrowRight")
    expect(position).to_contain_text(f"Slice {key + 1} of 20")
    assert image.evaluate("canvas => canvas.toDataURL()") != before
    image.hover()
    page.mouse.wheel(0, -100)
    expect(position).to_contain_text(f"Slice {key + 2} of 20")
    page.keyboard.press("r")
    expect(position).to_contain_text(f"Slice {key} of 20")


def test_a_cleared_study_shows_no_candidate_outline(page):
    with page.expect_response(lambda response: response.url.split("?")[0].endswith("preview.json")) as ahead:
        page.keyboard.press("j")
    assert any(ahead.value.json()["outlines"])
    expect_study_shown(page, "ACC-2")
    page.keyboard.press("j")
    expect_study_shown(page, "ACC-3")
    assert page.locator("#slice").evaluate(AMBER_PIXELS) == 0
    assert get_worklist_rows(page).nth(2).locator("canvas").evaluate(AMBER_PIXELS) == 0
    assert get_worklist_rows(page).nth(0).locator("canvas").evaluate(AMBER_PIXELS) > 0
    expect(page.locator("#ticks .lesion")).to_have_count(0)
    expect(page.locator("#facts")).not_to_contain_text("Measurements")


def test_verdicts_from_the_keyboard_are_stored_counted_and_undone(page):
    for key, then in (("c", "ACC-2"), ("x", "ACC-3")):
        page.keyboard.press(key)
        expect_study_shown(page, then)
    page.keyboard.press("3")
    expect(page.locator("#actions")).to_contain_text("Relabelled as pituitary by submit-key")
    expect(page.locator("#precision")).to_contain_text(re.compile("50% .* in 2 reviewed · 1 missed in 1"))
    page.keyboard.press("u")
    expect(page.locator("#actions")).to_contain_text("Not reviewed")

    page.reload()
    expect_study_shown(page, "ACC-3")
    expect(get_worklist_rows(page)).to_contain_text(["Confirmed", "Rejected", "No tumour"])
    page.get_by_label("Verdict", exact=True).select_option("none")
    expect(get_worklist_rows(page)).to_have_text([re.compile("ACC-3")])


def test_a_held_key_gives_one_verdict(page):
    page.keyboard.down("c")
    expect_study_shown(page, "ACC-2")
    page.keyboard.down("c")
    page.keyboard.up("c")
    page.keyboard.press("x")
    expect_study_shown(page, "ACC-3")
    expect(get_worklist_rows(page)).to_contain_text(["Confirmed", "Rejected", "No tumour"])


def test_a_verdict_that_is_not_saved_says_so_and_stays_on_the_study(page):
    page.context.set_offline(True)
    page.keyboard.press("c")
    expect(page.locator("#notice")).to_contain_text("The verdict on ACC-1 was not saved")
    expect_study_shown(page, "ACC-1")
    page.get_by_role("button", name="Refresh").click()
    expect(page.locator("#rows-message")).to_contain_text("The service cannot be reached")
    page.context.set_offline(False)
    page.get_by_role("button", name="Try again").click()
    expect_study_shown(page, "ACC-1")
    expect(page.locator("#actions")).to_contain_text("Not reviewed")


def test_delayed_images_never_appear_beside_another_study(page, service):
    held = []
    page.route(f"**/studies/{service.ids['ACC-3']}/artifacts/slices.jpg*", lambda route: held.append(route))
    get_worklist_rows(page).nth(2).click()
    expect(page.locator("#study-name")).to_have_text("ACC-3")
    expect(page).to_have_url(re.compile(f"study={service.ids['ACC-3']}"))
    expect(page.locator("#slice")).to_be_hidden()
    page.keyboard.press("c")
    get_worklist_rows(page).nth(0).click()
    expect_study_shown(page, "ACC-1")
    with page.expect_response(lambda response: "slices.jpg" in response.url) as late:
        held[0].continue_()
    late.value.finished()
    page.wait_for_timeout(200)
    assert page.locator("#slice").evaluate(AMBER_PIXELS) > 100
    expect(page.get_by_role("listbox")).not_to_contain_text("Confirmed")


def test_search_finds_any_study_and_is_omitted_from_the_url(page):
    page.keyboard.press("/")
    page.keyboard.type("ACC-CT\n")
    expect(page.locator("#stage")).to_contain_text("not cleared")
    assert "ACC" not in page.url
    page.keyboard.press("/")
    page.keyboard.type("p-2\n")
    expect_study_shown(page, "ACC-3")
    page.keyboard.press("/")
    page.keyboard.type("nobody\n")
    expect(page.locator("#rows-message")).to_contain_text("No study matches")
    expect(page.locator("#facts")).to_be_empty()
    page.keyboard.press("/")
    page.keyboard.press("Escape")
    expect_study_shown(page, "ACC-1")


def test_the_export_holds_what_the_filters_show(page):
    page.get_by_label("Show").select_option("flagged")
    expect(get_worklist_rows(page)).to_have_count(2)
    page.get_by_role("button", name="Export").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    with download.value.path().open(encoding="utf-8-sig") as file:
        assert {row["accession"] for row in csv.DictReader(file)} == {"ACC-1", "ACC-2"}


def test_markup_in_tags_and_file_names_is_escaped(page, service):
    page.keyboard.press("j")
    expect_study_shown(page, "ACC-2")
    assert page.locator("#facts").text_content().count(MARKUP) == 4  # patient, study, series and source
    page.get_by_label("Show").select_option("status:failed")
    expect_study_shown(page, f"{MARKUP}.png")
    page.keyboard.press("b")
    expect(page.locator(".batch h3").last).to_contain_text(MARKUP)
    page.goto(f"{service.url}/#/worklist?reason={MARKUP}&show=label:{MARKUP}")
    expect(page.locator("#scope")).to_contain_text(MARKUP)
    expect(page.locator("img[onerror]")).to_have_count(0)

    page.goto(service.report.as_uri())
    expect(page.locator("#not-analysed")).to_contain_text(f"{MARKUP}.png")
    expect(page.locator("svg image")).to_have_count(3)
    expect(page.locator("img")).to_have_count(0)


def test_a_read_only_key_is_offered_no_change(blank_page, service):
    sign_in(blank_page, service.url, service.keys["read"])
    expect(blank_page.locator("#actions")).to_contain_text("may read, but not give verdicts")
    blank_page.keyboard.press("b")
    expect(blank_page.get_by_role("progressbar").first).to_be_visible()
    expect(blank_page.get_by_role("button", name=re.compile("Upload|Retry|Scan|Confirm"))).to_have_count(0)


def test_a_batch_is_submitted_followed_and_retried_by_reason(page, service):
    directory = service.archive / "later"
    write_series(make_tumor_head(4), directory / "head")
    write_series(make_tumor_head(5), directory / "ct", Modality="CT")
    (directory / "notes.txt").write_text("notes")
    page.keyboard.press("b")
    expect(page.locator("#workers")).to_contain_text("1 worker")
    page.get_by_label("Scan an archive").fill(str(service.archive.parent))
    page.keyboard.press("Enter")
    expect(page.locator("#scan-error")).to_have_text("That path is outside the archive roots")
    expect(page.locator("#scan-roots")).to_contain_text(str(service.archive))
    page.get_by_label("Scan an archive").fill(str(directory))
    page.get_by_role("button", name="Scan", exact=True).dblclick()

    card = page.locator(".batch", has_text=str(directory))
    expect(card).to_contain_text(re.compile("done.*1 analysed.*1 skipped"))
    card.get_by_role("button", name="Retry").click()
    expect(page.locator("#notice")).to_have_text("1 study queued again")
    card.get_by_role("button", name="Not an image").click()
    expect(page.locator("#ignored-list")).to_contain_text("notes.txt")
    page.keyboard.press("Escape")
    card.get_by_role("link", name="Not an MR image").click()
    expect(get_worklist_rows(page)).to_have_text([re.compile("Skipped")])


def test_a_batch_that_waits_says_why_and_can_be_paused_and_resumed(page, service):
    # A batch of a `scan` command that has gone: the service's own worker leaves it alone.
    submit_paths(
        service.core, [str(service.archive / MARKUP / "ct")], load_model(METHOD[1]), actor="test", local=True
    )
    page.keyboard.press("b")
    card = page.locator(".batch").first
    expect(card).to_contain_text("Waiting: no worker is running")
    card.get_by_role("button", name="Pause").click()
    expect(card).to_contain_text("paused")
    card.get_by_role("button", name="Resume").click()
    expect(card).not_to_contain_text("paused")


def test_uploads_are_followed_to_their_outcome(page, tmp_path):
    write_nifti(make_tumor_head(6), tmp_path / f"{MARKUP}.nii")
    with zipfile.ZipFile(tmp_path / "two.zip", "w") as archive:
        for seed in (7, 8):
            for file in write_series(make_tumor_head(seed), tmp_path / "loose"):
                archive.write(file, file.name)
    for name in (f"{MARKUP}.nii", "two.zip"):
        page.locator("#upload-files").set_input_files(tmp_path / name)
    drop_files(page, ("empty.png", ""))
    expect(page.locator("#uploads")).to_contain_text("The file is empty")
    page.get_by_role("link", name="Open", exact=True).click()
    expect(page.locator("#uploads")).to_contain_text(f"{MARKUP}.nii")
    expect_study_shown(page, re.compile(r"onerror.*\.nii"))
    expect(page.locator("#slice")).to_be_visible()
    page.get_by_role("link", name="Open the 2 studies").click()
    expect(get_worklist_rows(page)).to_have_count(2)

    page.locator("#upload-folder-files").set_input_files(tmp_path / "loose")
    entry = page.locator("#uploads article").first
    expect(entry).to_contain_text(re.compile(r"loose \(40 files\).*Open the 2 studies"))


def test_a_cancelled_upload_is_not_sent_and_a_failed_poll_is_made_again(page, tmp_path):
    sent = []
    page.route("**/v1/studies", lambda route: sent.append(route))
    page.route("**/v1/batches/*", lambda route: route.abort(), times=1)
    for name in ("first", "second"):
        drop_files(page, (f"{name}.png", name))
    page.locator("#uploads article", has_text="second.png").get_by_role("button", name="Cancel").click()
    sent[0].continue_()
    expect(page.locator("#uploads")).to_contain_text("cannot be reached; trying again")
    expect(page.locator("#uploads").get_by_role("link", name="Open")).to_be_visible()
    assert len(sent) == 1


def test_a_double_click_gives_one_verdict_and_a_missed_tumour_has_its_own_words(page):
    page.get_by_role("button", name="Confirm").dblclick(delay=150)
    expect_study_shown(page, "ACC-2")
    page.keyboard.press("j")
    page.get_by_role("button", name="Tumour missed").click()
    expect(get_worklist_rows(page)).to_have_text(
        [re.compile(text) for text in ("Confirmed$", "mL$", "Tumour missed$")]
    )


def test_no_verdict_is_recorded_for_a_study_that_is_not_visible(page, service):
    held, review_count = [], count(service, reviews)
    page.route("**/studies/search*", lambda route: held.append(route))
    page.keyboard.press("/")
    page.keyboard.type("ACC-3\n")
    page.keyboard.press("c")
    page.route("**/slices.jpg*", lambda route: route.abort())
    page.wait_for_timeout(100)
    held[0].continue_()
    expect(page.locator("#actions")).to_contain_text("A verdict needs the pictures")
    page.keyboard.press("c")
    page.wait_for_timeout(200)
    assert count(service, reviews) == review_count


def test_a_verdict_during_another_ones_slow_save_is_kept(page):
    held = []
    page.route("**/verdict*", lambda route: held.append(route), times=1)
    page.keyboard.press("c")
    expect(page.locator("#actions")).to_have_text("Saving…")
    page.keyboard.press("j")
    expect_study_shown(page, "ACC-2")
    page.keyboard.press("x")
    expect_study_shown(page, "ACC-3")
    held[0].continue_()
    expect(get_worklist_rows(page)).to_contain_text(["Confirmed", "Rejected", "No tumour"])


def test_keys_after_a_filter_go_on_reviewing_and_a_link_is_not_listed_under_the_wrong_one(page, service):
    page.get_by_label("Show").focus()
    page.get_by_label("Show").select_option("flagged")
    expect(get_worklist_rows(page)).to_have_count(2)
    page.keyboard.press("ArrowDown")
    expect_study_shown(page, "ACC-2")
    page.goto(f"{service.url}/#/worklist?batch=1&show=flagged&study={service.ids['ACC-3']}")
    expect_study_shown(page, "ACC-3")
    expect(page.get_by_label("Show")).to_have_value("flagged")
    expect(get_worklist_rows(page)).to_contain_text(["ACC-1", "ACC-2"])
    expect(get_worklist_rows(page)).to_have_count(2)
    expect(page.locator("#position")).to_have_text("The open study is not in this list")
    page.keyboard.press("o")
    page.goto(f"{service.url}/#/worklist?batch=1")
    expect_study_shown(page, "ACC-1")
    assert page.locator("#slice").evaluate(AMBER_PIXELS) > 100


def test_a_portrait_tablet_shows_the_image_with_the_verdict_buttons(page):
    expect(page.get_by_text("Series used: FLAIR")).to_be_in_viewport()
    page.set_viewport_size({"width": 768, "height": 1024})
    for part in (page.locator("#slice"), page.get_by_role("button", name="Confirm")):
        expect(part).to_be_in_viewport(ratio=1)


def test_an_idle_tab_signs_out(blank_page, service):
    blank_page.clock.install()
    sign_in(blank_page, service.url, service.keys["read"])
    blank_page.clock.fast_forward("16:00")
    expect(blank_page.locator("#sign-in-error")).to_contain_text("idle")


def test_only_files_under_the_current_digest_are_cached(service):
    index = httpx.get(service.url)
    [script_path] = re.findall(r'<script type="module" src="(.+?)"', index.text)
    assert "immutable" in httpx.get(f"{service.url}/{script_path}").headers["Cache-Control"]
    for response in (index, httpx.get(f"{service.url}/review/outdated/app.js")):
        assert (response.status_code, response.headers["Cache-Control"]) == (200, "no-store")


def test_the_api_has_a_reference_page(blank_page, service):
    blank_page.goto(f"{service.url}/docs")
    blank_page.wait_for_function("() => document.getElementById('list_studies')")
    expect(blank_page.locator("#list_studies")).to_contain_text(
        re.compile("GET /v1/studies.*min_volume.*this many mL")
    )
    expect(blank_page.locator("#upload_study")).to_contain_text(
        re.compile(r"role: submit.*multipart/form-data.*-F file=@FILE.*413The body is too large", re.DOTALL)
    )


def test_a_long_worklist_is_read_as_far_as_it_is_scrolled(page, service):
    with service.engine.begin() as connection:
        copy_study(connection, service.ids["ACC-1"], 2000)
    pages = []
    page.on("request", lambda request: "v1/studies/search" in request.url and pages.append(request.url))
    page.goto(f"{service.url}/#/worklist?show=label:glioma")
    for read in (100, 200, 300):
        expect(page.locator("#rows")).to_have_css("height", f"{68 * read}px")
        page.get_by_role("listbox").evaluate("list => list.scrollTop = list.scrollHeight")
    expect(page.locator("#rows")).to_have_css("height", f"{68 * 400}px")
    expect(page.locator("#row-295")).to_be_in_viewport()
    assert get_worklist_rows(page).count() < 25
    assert len(pages) == 4
