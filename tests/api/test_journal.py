"""Deletions and revocations that follow the newest backup survive a restore."""

import shutil
from contextlib import closing

from brainsieve.service.backup import journal
from brainsieve.settings import Settings
from tests.backups import read_tree, run_command
from tests.scanning import write_dicom, write_picture
from tests.serving import Api, zipped


def test_a_restore_repeats_what_followed_the_backup(any_api, tmp_path):
    def restore(name, *options):
        (directory := tmp_path / name).mkdir()
        result = run_command(Settings(home=directory / "home"), "restore", backup_path, *options)
        assert result.exit_code == 0, result.output
        return closing(Api(directory, key=name))

    api, backup_path = any_api, tmp_path / "backups/site.tar.gz"
    files = write_dicom(api.archive / "Withdrawn", "withdrawn", PatientID="SECRET-ID")
    write_picture(api.archive / "kept.png", 1)
    api.scan()
    upload_id = api.upload("copy.zip", zipped(files))["id"]  # an alias of the study's id
    api.work()
    api.post("/v1/cohorts", json={"format": "bids"}).raise_for_status()  # whose expiry the restore audits
    former_key = api.key("former", "read")
    assert run_command(api.service.settings, "backup", backup_path).exit_code == 0
    api.delete(f"/v1/studies/{upload_id}").raise_for_status()
    assert run_command(api.service.settings, "keys", "revoke", "former").exit_code == 0
    entries = b"".join(read_tree(backup_path.parent / journal.DIRECTORY_NAME).values())
    assert b"SECRET-ID" not in entries and b"Withdrawn" not in entries

    with restore("copy", "--undo-deletions") as copy:
        assert sorted(copy.names()) == ["Withdrawn", "kept.png"]
        assert copy.get("/v1/studies", headers=former_key).status_code == 401
        copy.delete(
            f"/v1/studies/{copy.ids()['kept.png']}"
        ).raise_for_status()  # not in the original's journal
    with restore("restored") as restored:
        shutil.copytree(api.archive, restored.archive, dirs_exist_ok=True)
        assert restored.names() == ["kept.png"]
        restored.scan()
        assert restored.names() == ["kept.png"]


def test_a_piped_backup_is_restored_with_the_journal_of_the_home(api, tmp_path):
    write_picture(api.archive / "deleted.png", 1)
    api.scan()
    content = run_command(api.service.settings, "backup", "-").stdout_bytes
    api.delete(f"/v1/studies/{api.ids()['deleted.png']}").raise_for_status()
    home = api.service.settings.home
    settings = Settings(home=home, database_url=f"sqlite:///{tmp_path}/new.sqlite")
    (entry_path,) = (home / journal.DIRECTORY_NAME).iterdir()
    entry = entry_path.read_bytes()
    entry_path.write_bytes(entry[:-9])
    assert "is damaged" in run_command(settings, "restore", "-", input=content).stderr
    entry_path.write_bytes(entry)
    assert "stay deleted: 1." in run_command(settings, "restore", "-", input=content).stdout
