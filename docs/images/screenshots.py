"""Retake the pictures in docs/review.md from synthetic heads: `python -m docs.images.screenshots`.

It needs the `dev` extra and Chromium on the PATH. The temporary folder and the host get plain names.
"""

import io
import socket
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, Route, expect

from brainsieve.demo.archive import write_archive, write_visits
from brainsieve.demo.dicom import write_series
from brainsieve.demo.heads import Tumor, make_head
from tests.browser import open_browser, sign_in
from tests.servers import Site

SHOWN_ROOT, SHOWN_HOST = "/archive", "workstation"
TUMORS: list[Tumor | None] = ["glioma", "meningioma", "glioma", None, "pituitary", "glioma", None, None]


def write_heads(folder: Path) -> None:
    """Heads at a scanner's resolution; the demo archive's are smaller, to be quick."""
    for seed, tumor in enumerate(TUMORS * 2, 20):
        sequence = "flair" if tumor in ("glioma", None) else "t1c"
        head, _ = make_head(seed, sequence=sequence, tumor=tumor, shape=(30, 288, 288))
        write_series(head, folder / str(seed), StudyDate=f"202403{seed - 19:02}")


def save(page: Page, name: str) -> None:
    page.wait_for_timeout(1000)
    picture = Image.open(io.BytesIO(page.screenshot()))
    picture.save(Path(__file__).with_name(f"{name}.webp"), quality=85)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, open_browser() as browser:
        root = Path(folder, "archive")
        write_heads(root / "2024")
        write_archive(root / "mixed")
        write_visits(root / "mixed/follow-up")

        def disguise(route: Route) -> None:
            response = route.fetch()
            body = response.text().replace(str(root), SHOWN_ROOT).replace(socket.gethostname(), SHOWN_HOST)
            route.fulfill(response=response, body=body)

        with Site(Path(folder, "site"), BRAINSIEVE_ARCHIVE_ROOTS=root) as site:
            api = site.serve()
            key = site.run("keys", "create", "demo", "--role", "submit").stdout
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            page.route(
                lambda url: "/v1/" in url and "/artifacts/" not in url and "/series/" not in url, disguise
            )
            sign_in(page, f"{api.url}/#/batches", key)
            for finished, name in enumerate(("2024", "mixed"), 1):
                page.get_by_label("Scan an archive").fill(str(root / name))
                page.get_by_role("button", name="Scan", exact=True).click()
                expect(page.locator(".batch", has_text="· done ·")).to_have_count(finished, timeout=300_000)

            page.get_by_role("link", name="Worklist").click()
            for _ in range(3):
                name = page.locator("#study-name").inner_text()
                page.get_by_role("button", name="Confirm").click()
                expect(page.locator("#study-name")).not_to_have_text(name)
            expect(page.locator("#notice")).to_be_empty()
            page.mouse.move(700, 20)
            expect(page.locator(".pane")).to_have_count(1)
            save(page, "worklist")

            page.get_by_label("Show").select_option("trend:growing")
            expect(page.locator("#timeline")).to_be_visible()
            page.get_by_role("button", name="With the prior").click()
            expect(page.locator(".pane")).to_have_count(2)
            page.locator("#timeline").scroll_into_view_if_needed()
            save(page, "prior")

            page.set_viewport_size({"width": 1200, "height": 560})
            page.keyboard.press("b")
            expect(page.get_by_role("progressbar")).to_have_count(2)
            save(page, "batches")

            page.set_viewport_size({"width": 1200, "height": 640})
            report = site.folder / "report.html"
            site.scan(root / "2024", "--report", report)
            report.write_text(report.read_text().replace(str(root), SHOWN_ROOT))
            page.goto(report.as_uri())
            save(page, "report")


if __name__ == "__main__":
    main()
