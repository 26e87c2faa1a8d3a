"""What Git knows of a repository: what it ignores, the commit that holds each file, and each file's attributes.

Only commands that read its index and its objects are run, and so none of its hooks or filters. The two settings through
which even these could start a program, a file system monitor and a partial clone's remote, are turned off.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from datakit import storage
from datakit.errors import DatakitError
from datakit.sources.inputs import TEXT, Input, note, some_of
from datakit.wording import counted, first_line

_LARGEST_TEXT = 64 << 20
_SUBMODULE = "160000"
_NOT_CHECKED_OUT = "S"
# One entry of `git ls-files -z -t --stage --debug`: its tag, mode, blob and path, and the file's ctime and size.
_INDEX_ENTRY = re.compile(r"(\S) (\d+) (\w+) \d\t([^\0]*)\0  ctime: (\d+):(\d+)\n.*\n.*\n.*\n  size: (\d+).*\n")
_ATTRIBUTE_VALUES = {"unspecified": None, "unset": False, "false": False}


class GitError(DatakitError):
    """The message is only the cause."""


def _run(top: str, *arguments: str, stdin: str = "") -> str:
    """A command's output. `top` is the folder that holds the .git."""
    import subprocess

    environment = {name: value for name, value in os.environ.items() if not re.match("GIT_(?!CONFIG)", name)}
    environment["GIT_ALLOW_PROTOCOL"] = ""
    environment["GIT_FLUSH"] = "0"
    environment["GIT_CEILING_DIRECTORIES"] = os.path.dirname(os.path.realpath(top))
    command = ["git", "-C", top, "-c", "core.fsmonitor=", *arguments]
    try:
        done = subprocess.run(command, env=environment, input=os.fsencode(stdin), capture_output=True, check=False)
    except OSError as error:
        raise GitError(f"git cannot be run: {error.strerror}") from None
    if done.returncode:
        raise GitError(first_line(Exception(done.stderr.decode(errors="replace") or "git failed")))
    return os.fsdecode(done.stdout)


def _items(output: str) -> list[str]:
    return output.split("\0")[:-1]


def _only(folder: str) -> list[str]:
    return ["--", f":(literal){folder}"] if folder else []


def ignored(top: str, folder: str, with_excludes: bool) -> set[str] | None:
    """The untracked files and folders that Git ignores in a folder of the repository. None if it ignores all of it.

    `with_excludes` adds .git/info/exclude and the user's global excludes to the .gitignore files.
    """
    if folder:
        with contextlib.suppress(GitError):  # It fails if the folder is not ignored.
            _run(top, "check-ignore", "--quiet", "--", f"./{folder[:-1]}")
            return None
    rules = "--exclude-standard" if with_excludes else "--exclude-per-directory=.gitignore"
    listed = _run(top, "ls-files", "-z", "--others", "--ignored", "--directory", rules, *_only(folder))
    return {top + path for path in _items(listed)}


def _blobs(top: str, revision: str, folder: str = "") -> dict[str, str]:
    """Git's hash of each file at a revision, by its location."""
    listed = _run(top, "ls-tree", "-r", "-z", "--full-tree", "--end-of-options", revision, *_only(folder)[1:])
    return {top + path: blob for blob, path in re.findall(r"\d+ \w+ (\w+)\t([^\0]*)\0", listed)}


def add_commits(top: str, folder: str, inputs: Sequence[Input]) -> None:
    """Give the inputs, which lie in a folder of the repository, what `holds` needs. Note what the checkout lacks."""
    try:
        commit = _run(top, "rev-parse", "--verify", "HEAD").strip()
        blobs = _blobs(top, commit, folder)
        index = _run(top, "ls-files", "-z", "-t", "--stage", "--debug", *_only(folder))
    except GitError:
        return  # There is no commit yet, or the walk has noted why Git cannot be asked.
    # A file that changed as late as the index was written may have changed again within the same tick of the clock.
    index_time = os.stat(top + ".git/index").st_mtime_ns if os.path.isfile(top + ".git/index") else 0
    ctimes = {}
    absent = []
    empty = []
    for tag, mode, blob, path, seconds, nanoseconds, size in _INDEX_ENTRY.findall(index):
        ctime = int(seconds) * 10**9 + int(nanoseconds)
        if tag == _NOT_CHECKED_OUT and not os.path.lexists(top + path):
            absent.append(path)
        elif mode == _SUBMODULE and not storage.list_names(top + path):
            empty.append(path)
        elif ctime < index_time:
            ctimes[top + path, blob, int(size)] = ctime
    for input in inputs:
        input.blob = blobs.get(input.location)
        input.ctime = ctimes.get((input.location, input.blob, input.size))
        if input.blob and (input.format != TEXT or holds(input)):  # The tasks that read a file's lines do not ask.
            input.commit = commit
    if absent:
        note(f"{top}: a sparse checkout that lacks {counted(len(absent), 'file')}. Run `git sparse-checkout disable`.")
    if empty:
        note(f"{top}: these submodules are empty: {some_of(empty)}. Run `git submodule update --init`.")


def holds(input: Input, ctime: int | None = None) -> bool:
    """Whether the input's commit holds the file as it is now. As in Git, only one that was touched is hashed."""
    if ctime is not None and ctime == input.ctime:
        return True
    return input.blob is not None and input.blob in _blob_names(input, len(input.blob))


def submodules(top: str) -> set[str]:
    """Their locations, without a last slash."""
    with contextlib.suppress(GitError):
        entries = _items(_run(top, "ls-files", "-z", "--stage"))
        return {top + entry.partition("\t")[2] for entry in entries if entry.startswith(_SUBMODULE)}
    return set()


def blobs_at(top: str, revision: str) -> dict[str, str]:
    """As `_blobs`, for the revision of --changed-since. A submodule's hash is its commit."""
    try:
        return _blobs(top, revision)
    except GitError as error:
        raise DatakitError(
            f'{top}: Git cannot read the revision "{revision}" ({error}). '
            "--changed-since needs a clone that has the commit."
        ) from None


def changed_since(top: str, inputs: Sequence[Input], revision: str) -> list[Input]:
    """Files are hashed here, since `git diff` would run the repository's filters. One that only moved is not new."""
    old = set(blobs_at(top, revision).values())
    digits = len(next(iter(old), ""))
    return [input for input in inputs if old.isdisjoint(_blob_names(input, digits))]


def _blob_names(input: Input, digits: int) -> Iterator[str]:
    """What Git would call the file: as it is, with the line ends of a checkout on Windows undone, or as in LFS."""

    def blob(size: int, data: bytes = b"") -> Any:
        return hashlib.new("sha256" if digits == 64 else "sha1", b"blob %d\0" % size + data)

    with contextlib.suppress(OSError), open(input.location, "rb") as file:  # Its reader reports a failure.
        yield hashlib.file_digest(file, lambda: blob(input.size)).hexdigest()
        file.seek(0)
        if input.size <= _LARGEST_TEXT:
            text = file.read().replace(b"\r\n", b"\n")
            yield blob(len(text), text).hexdigest()
        file.seek(0)
        content = hashlib.file_digest(file, "sha256").hexdigest()
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{content}\nsize {input.size}\n".encode()
        yield blob(len(pointer), pointer).hexdigest()


def add_attributes(top: str, rule_files: Sequence[str], inputs: Sequence[Input]) -> None:
    """Mark the inputs that these .gitattributes files call vendored or generated, as GitHub's Linguist reads them.

    Git reads copies of the files in a new repository, since `top` may be no repository, or a URL.
    """
    import tempfile

    rules = {
        location.removeprefix(top): storage.read_bytes(location) for location in rule_files if "/../" not in location
    }
    if not any(b"linguist-" in text for text in rules.values()):
        return
    paths = "".join(f"./{input.location.removeprefix(top)}\0" for input in inputs)
    with tempfile.TemporaryDirectory(prefix="datakit-") as copy:
        for path, text in rules.items():
            storage.write_bytes(f"{copy}/{path}", text)
        try:
            _run(copy, "init", "--quiet", "--template=")
            arguments = ("check-attr", "--stdin", "-z", "linguist-vendored", "linguist-generated")
            values = _items(_run(copy, "-c", "core.attributesFile=", *arguments, stdin=paths))[2::3]
        except GitError as error:
            raise DatakitError(f"{rule_files[0]}: Git is needed to read it ({error}). Install Git.") from None
    for input, vendored, generated in zip(inputs, values[::2], values[1::2], strict=True):
        input.vendored = _ATTRIBUTE_VALUES.get(vendored, True)
        input.generated = _ATTRIBUTE_VALUES.get(generated, True)
