"""No output destroys a file: it is written whole or not at all, and never over a store or input."""

import os
import resource
import shutil
import signal
import subprocess

import pytest

import tilefwk
from support.cli import MATMUL, TILEFWK, only_line, run, write_ops
from support.formats import FIXTURES
from tilefwk.base.files import write_output

WRITERS = {
    "export": ["export", "workload.json", "-o"],
    "import": ["import", "workload.json", "-o"],
    "report": ["report", "workload.json", "-o"],
    "trace": ["explain", "workload.json", "--trace"],
    "studies": ["studies", "-o"],
    "bundle": ["cache", "export"],
}


@pytest.fixture(scope="module")
def tuned_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEFWK_HOME", str(folder / "home"))
        workload = tilefwk.load(write_ops(folder, [MATMUL]))
        tilefwk.tune(workload, direct=True, trials=2, evaluations=8)
    return folder


@pytest.fixture
def folder(tuned_folder, tmp_path, monkeypatch):
    shutil.copytree(tuned_folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("words", WRITERS.values(), ids=WRITERS)
def test_no_output_replaces_the_store(folder, home, words):
    before = (store := home / "tilefwk.db").read_bytes()
    assert "the store itself" in only_line(run(*words, store, code=2).stderr)
    assert store.read_bytes() == before


def test_nor_a_link_to_it_its_log_a_store_to_come_or_another_database(folder, home, monkeypatch):
    (folder / "soft").symlink_to(home / "tilefwk.db")
    os.link(home / "tilefwk.db", folder / "hard")
    shutil.copy(home / "tilefwk.db", folder / "copy")
    monkeypatch.setenv("TILEFWK_DB", f"sqlite:///{folder}/later.db")
    for name in ("soft", "hard", "home/tilefwk.db-wal", "later.db", "copy"):
        with pytest.raises(tilefwk.InputError, match=r"the store itself|a database"):
            write_output(folder / name, b"text")


@pytest.mark.parametrize("name", ["export", "import", "report", "trace"])
def test_no_output_replaces_an_input(folder, name):
    os.link("workload.json", "alias")
    before = (folder / "alias").read_bytes()
    assert "the input" in only_line(run(*WRITERS[name], "alias", code=2).stderr)
    assert (folder / "alias").read_bytes() == before


def test_a_platform_file_is_an_input_too(folder):
    before = (FIXTURES / "format-0001-measured" / "lab.ini").read_bytes()
    (folder / "lab.ini").write_bytes(before)
    refusal = run(*WRITERS["import"], "lab.ini", "--soc", "lab.ini", code=2).stderr
    assert ("the input" in refusal, (folder / "lab.ini").read_bytes()) == (True, before)


@pytest.mark.parametrize("name", ["export", "import"])
def test_a_full_disk_leaves_the_earlier_file(folder, name):
    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))

    (folder / "earlier").write_text(text := "what was here before\n" * 9)
    for path in (folder / "home", folder / "home" / "tilefwk.db"):
        path.chmod(0o555)  # SQLite then needs no side files
    done = subprocess.run(
        [TILEFWK, *WRITERS[name], "earlier"],
        preexec_fn=fill_the_disk,
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    (folder / "home").chmod(0o755)
    assert (done.returncode, "free some space" in done.stderr) == (2, True), done.stderr
    assert (folder / "earlier").read_text() == text
    assert not list(folder.glob(".*"))


def test_a_bundle_replaces_only_a_bundle_and_never_with_nothing(folder):
    for _ in range(2):
        run("cache", "export", "good.bundle")
    good = (folder / "good.bundle").read_bytes()
    run("cache", "export", "good.bundle", env={"TILEFWK_HOME": str(folder / "none")}, code=2)
    run("cache", "export", "good.bundle", "--name", "mistyped", code=2)
    assert (folder / "good.bundle").read_bytes() == good
    (folder / "profile.csv").write_text("Name,Type\n")
    assert "only a bundle" in run("cache", "export", "profile.csv", code=2).stderr
    assert (folder / "profile.csv").read_text() == "Name,Type\n"


def test_an_output_follows_a_link_keeps_permissions_and_can_be_a_stream(folder):
    (folder / "real").touch(mode=0o600)
    (folder / "link").symlink_to("real")
    run(*WRITERS["export"], "link")
    assert ((folder / "link").is_symlink(), (folder / "real").stat().st_mode & 0o777) == (1, 0o600)
    assert run(*WRITERS["export"], "/dev/stdout").stdout == (folder / "real").read_text()
