"""The package as a user gets it: built, installed into a new environment, and run outside the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.outputs import examples

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
LINKS = {"datakit/cli", "datakit/trainers"}
UV = str(Path(sys.executable).with_name("uv"))


def run(*words, cwd=None):
    result = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("clone")
    for name in ("datakit", "cli", "trainers"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "test", cwd=folder)
    return folder


def build_wheel(source, folder):
    run(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, source)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """Built from a source zip, in which the links have become plain files."""
    folder = tmp_path_factory.mktemp("wheel")
    run("git", "archive", "--output", folder / "source.zip", "HEAD", cwd=clone)
    shutil.unpack_archive(folder / "source.zip", folder / "source")
    assert all((folder / "source" / link).is_file() for link in LINKS)
    return build_wheel(folder / "source", folder)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder


@pytest.mark.parametrize("source", ["zip", "sdist"])
def test_the_wheel_holds_every_file_of_the_packages(source, clone, wheel, tmp_path):
    if source == "sdist":
        run(UV, "build", "--sdist", "--python", sys.executable, "--out-dir", tmp_path, clone)
        wheel = build_wheel(next(tmp_path.glob("*.tar.gz")), tmp_path)
    files = run("git", "ls-files", "datakit", "cli", "trainers", cwd=clone).split()
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {file if file.startswith("datakit/") else f"datakit/{file}" for file in files} - LINKS


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_bare_commands_work_in_a_java_repository(way, clone, wheel, environment, tmp_path):
    package = wheel if way == "wheel" else f"git+{clone.as_uri()}"
    run(UV, "pip", "install", "--python", environment / "bin/python", "--reinstall-package", "llm-datakit", package)
    assert not list(environment.glob("lib/*/site-packages/torch"))
    assert "--data" in run(environment / "bin/python", "-m", "datakit.trainers.ddp", "--help", cwd=tmp_path)
    assert run(environment / "bin/python", "-m", "datakit", "--version", cwd=tmp_path) == "datakit 0.2.0\n"
    (tmp_path / "src").mkdir()
    (tmp_path / "src/Main.java").write_text("class Main {\n" + "    int x = 1;\n" * 900 + "}\n")
    (tmp_path / "pom.xml").write_text("<project/>")
    assert "1 read = 1 kept" in run(environment / "bin/datakit", "infill", "--lang", "java", cwd=tmp_path)
    assert "0 examples cut" in run(environment / "bin/datakit", "pack", cwd=tmp_path)
    assert "was rebuilt, and matches" in run(environment / "bin/datakit", "verify", "--source", cwd=tmp_path)
    assert {example["source"] for example in examples(tmp_path / "datakit-out/packed")} == {"src/Main.java"}
