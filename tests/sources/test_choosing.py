"""--exclude, --changed-since, --valid-by and .gitattributes."""

import subprocess
import zipfile

import pytest

import datakit
from datakit.errors import DatakitError
from tests.sources.reading import column, git, jsonl, noted, saved, table, write

PATHS = ["a.lock", "docs/gen/x.py", "gen/x.py", "keep.lock", "src/vendor/y.py", "src/z.py"]
EXCLUDE = ("vendor/", "*.lock", "!keep.lock", "/gen")
KEPT = ["docs/gen/x.py", "keep.lock", "src/z.py"]


def test_exclude_in_a_folder_an_archive_and_a_table(tmp_path):
    folder = write(tmp_path / "repo", dict.fromkeys(PATHS, "x"))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path in PATHS:
            archive.writestr(path, "x")
    for source in (folder, tmp_path / "a.zip"):
        assert column("path", source, exclude=EXCLUDE) == KEPT
        assert "--exclude leaves out 3 files" in noted(source, exclude=EXCLUDE)
    rows = table(saved(tmp_path, "a.jsonl", jsonl(*({"text": "x", "path": path} for path in PATHS))), exclude=EXCLUDE)
    assert [row["reason"] for row in rows] == [None if path in KEPT else "excluded" for path in PATHS]
    assert "matches none" in noted(folder, exclude=("nothing",))


@pytest.fixture
def repo(tmp_path):
    old = ["same.py", "edited.py", "dirty.py", "moved.py", "crlf.py", "gone.py", "sub/same.py"]
    repo = write(tmp_path / "repo", {name: f"name = '{name}'\n" for name in old})
    git(repo, "init")
    git(repo, "add", ".")
    git(repo, "commit", "-m", "old")
    git(repo, "tag", "v1")
    git(repo, "mv", "moved.py", "sub/renamed.py")
    git(repo, "rm", "gone.py")
    write(repo, {"edited.py": "edited = 1\n", "sub/néw.py": "new = 1\n"})
    git(repo, "add", ".")
    git(repo, "commit", "-m", "new")
    return write(repo, {"dirty.py": "dirty = 1\n", "untracked.py": "loose = 1\n", "crlf.py": "name = 'crlf.py'\r\n"})


def test_changed_since(repo, tmp_path):
    write(repo, {".git/info/attributes": "* filter=spy"})
    git(repo, "config", "filter.spy.clean", f"touch {tmp_path}/ran; cat")
    assert column("source", repo, changed_since="v1") == ["dirty.py", "edited.py", "sub/néw.py", "untracked.py"]
    assert column("source", repo, changed_since="HEAD") == ["dirty.py", "untracked.py"]
    assert column("source", repo / "sub", changed_since="HEAD~1") == ["néw.py"]
    assert not (tmp_path / "ran").exists()
    for source, revision, message in [
        (repo, "v9", 'the revision "v9"'),
        (repo, "--help", 'the revision "--help"'),
        (repo / "sub", "HEAD", "No file of the sources has changed"),
        (write(tmp_path / "plain", {"a.py": "x"}), "HEAD", "in no local Git repository"),
    ]:
        with pytest.raises(DatakitError, match=message):
            table(source, changed_since=revision)


def test_verify_chooses_the_same_files(repo, tmp_path):
    options = {"changed_since": "v1", "exclude": "sub/", "valid_fraction": 0.5, "valid_by": "path", "workers": 1}
    datakit.tokenize(repo, out=tmp_path / "out", **options)
    assert datakit.verify(tmp_path / "out", source=True)["documents"] == 3


@pytest.mark.parametrize("by", ["path", "repository"])
def test_an_edited_file_keeps_its_side(tmp_path, by):
    def held_out(week):
        rows = [{"text": f"{week} {n}", "path": f"{n}.py", "repo_name": f"r{n % 40}"} for n in range(400)]
        found = table(saved(tmp_path, f"{week}.jsonl", jsonl(*rows)), valid_fraction=0.3, valid_by=by)
        sides = [{row[by] for row in found if row["split"] == split} for split in ("train", "validation")]
        assert sides[0].isdisjoint(sides[1]) and 0.15 < len(sides[1]) / len(sides[0] | sides[1]) < 0.45
        return sides[1]

    assert held_out("first") == held_out("second")
    with pytest.raises(DatakitError, match=rf"no column of each row's {by} \(found: text\)"):
        table(saved(tmp_path, "bare.jsonl", jsonl({"text": "a"})), valid_fraction=0.3, valid_by=by)


def test_gitattributes_agree_with_git(tmp_path):
    paths = ["a.js", "a.pb.go", "lib/b.js", "lib/own/c.js", "lib/own/d.pb.go", "x/lib/e.js", "with space/f.js"]
    rules = {
        ".gitattributes": "# a note\nlib/** linguist-vendored\n*.pb.go text linguist-generated=true\n"
        'x linguist-vendored\n"with space/*" linguist-generated\n/a.js linguist-generated=false\n',
        "lib/own/.gitattributes": "*.js -linguist-vendored\r\nd.* !linguist-generated\r\n",
    }
    git(write(tmp_path, dict.fromkeys(paths, "x") | rules), "init")
    meanings = {"set": True, "true": True, "unset": False, "false": False, "unspecified": None}
    for source in (tmp_path, tmp_path / "lib"):
        for row in table(source, lang=("js,go",)):
            for name in ("vendored", "generated"):
                command = ["git", "-C", tmp_path, "check-attr", f"linguist-{name}", row["path"]]
                said = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1]
                assert row[f"linguist_{name}"] == meanings[said], row["path"]


def test_exclude_takes_the_names_that_are_printed(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, dict.fromkeys(["one/a.py", "one/b.py", "two/a.py"], "x")))
    with zipfile.ZipFile("c.zip", "w") as archive:
        archive.writestr("a.py", "x")
    sources = ["one", "two", "c.zip"]
    names = column("source", *sources)
    for name in names:
        assert column("source", *sources, exclude=(name,)) == [other for other in names if other != name]
    assert column("source", "one", "two", exclude=("*.py", "!two/a.py")) == ["two/a.py"]
    assert column("source", "one", exclude=("one/a.py",)) == ["b.py"]
    datakit.clean("one", "two", out="clean", dedup="none", filters="none", workers=1)
    assert column("reason", "clean", exclude=("one/a.py",)) == ["excluded", None, None]
    assert column("reason", saved(tmp_path, "a.jsonl", jsonl("a", "b")), exclude=("a.jsonl:2",)) == [None, "excluded"]


@pytest.mark.parametrize("command", [datakit.clean, datakit.tokenize])
@pytest.mark.parametrize(("fraction", "split"), [(0.0001, "validation"), (0.9999, "train")])
def test_neither_split_may_come_out_empty(tmp_path, command, fraction, split):
    source = saved(tmp_path, "a.jsonl", jsonl("one text", "another text"))
    with pytest.raises(DatakitError, match=f"--valid-fraction {fraction} leaves the split {split} empty"):
        command(source, valid_fraction=fraction, filters="none", out=tmp_path / "out", workers=1)
    assert not (tmp_path / "out").exists()
