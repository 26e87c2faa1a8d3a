"""The benchmarks' inputs. Each is made on first use, under one folder, and kept."""

import base64
import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

Document = tuple[str, str]  # A path and a text.
LICENSES = ("mit", "apache-2.0", "bsd-3-clause")
DEEP_FILES = 50_000
_ROWS_IN_A_GROUP = 1000


class Corpora:
    def __init__(self, root: Path, own_folder: Path | None) -> None:
        self._root = root
        self._own = own_folder

    def _made(self, name: str, make: Callable[[Path], object]) -> Path:
        path = self._root / name
        if not path.exists():
            self._root.mkdir(parents=True, exist_ok=True)
            print(f"Making {path}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=self._root) as scratch:
                make(Path(scratch, name))
                Path(scratch, name).rename(path)
        return path

    def folder(self) -> Path:
        """Java files: the user's own, or the OpenJDK 17 sources."""

        def unpack(path: Path) -> None:
            with zipfile.ZipFile(_from_debian("openjdk-17-source", "src.zip", path.parent)) as archive:
                archive.extractall(path)

        return self._own or self._made("openjdk", unpack)

    def documents(self) -> Iterator[Document]:
        for path in sorted(self.folder().rglob("*.java")):
            yield str(path.relative_to(self.folder())), path.read_bytes().decode(errors="replace")

    def parquet(self, times: int = 1) -> Path:
        repeated = (document for _ in range(times) for document in self.documents())
        return self._made(f"java-{times}x.parquet", lambda path: _write_parquet(path, repeated))

    def with_metadata(self, times: int) -> Path:
        """A table like The Stack's, whose rows have a made-up license, stars and a nested language."""

        def write(path: Path) -> None:
            source = pq.ParquetFile(self.parquet())
            metadata = [("license", pa.string()), ("stars", pa.int64()), ("meta", pa.struct({"language": pa.string()}))]
            schema = pa.schema([*source.schema_arrow, *metadata])
            rng = random.Random(0)
            with pq.ParquetWriter(path, schema) as writer:
                for group in list(range(source.num_row_groups)) * times:
                    table = source.read_row_group(group)
                    licenses = rng.choices(LICENSES, k=len(table))
                    stars = rng.choices(range(1000), k=len(table))
                    meta = [{"language": "Java"}] * len(table)
                    writer.write_table(pa.table([*table.columns, licenses, stars, meta], schema=schema))

        return self._made(f"java-with-metadata-{times}x.parquet", write)

    def stack(self, times: int, is_nested: bool) -> Path:
        """The files as in The Stack v3, with a repository in each row, or the same fields with a file in each row.

        Each Java package stands for a repository, so that most are small and a few have hundreds of files.
        """

        def write(path: Path) -> None:
            packages = itertools.groupby(sorted(self.documents(), key=_package), _package)
            groups: list[list[dict[str, Any]]] = [[]]
            file_count = 0
            for number, (name, documents) in enumerate(packages):
                row = _repository_row(name, number, documents)
                if file_count >= _ROWS_IN_A_GROUP:
                    groups.append([])
                    file_count = 0
                file_count += len(row["files"])
                shared = {key: value for key, value in row.items() if key != "files"}
                groups[-1] += [row] if is_nested else [shared | file for file in row["files"]]
            tables = [pa.Table.from_pylist(group) for group in groups]
            with pq.ParquetWriter(path, tables[0].schema) as writer:
                for table in tables * times:
                    writer.write_table(table)

        return self._made(f"stack-{'nested' if is_nested else 'flat'}-{times}x.parquet", write)

    def one_large_row(self, size: int) -> Path:
        """One repository with so many bytes of distinct files, in one row."""

        def documents() -> Iterator[Document]:
            left = size
            for number, (path, text) in enumerate(itertools.cycle(self.documents())):
                yield f"{number}/{path}", f"// {number}\n{text}"
                left -= len(text)
                if left <= 0:
                    return

        def write(path: Path) -> None:
            pq.write_table(pa.Table.from_pylist([_repository_row("one/large", 0, documents())]), path)

        return self._made(f"stack-row-of-{size}.parquet", write)

    def json_lines(self, times: int = 1) -> Path:
        records = ({"path": path, "content": text} for _ in range(times) for path, text in self.documents())
        return self._made(f"java-{times}x.jsonl", lambda path: _write_lines(path, records))

    def small_repository(self) -> Path:
        def copy(path: Path) -> None:
            path.mkdir()
            files = sorted(self.folder().rglob("*.java"))
            for number, file in enumerate(random.Random(0).sample(files, min(100, len(files)))):
                shutil.copy(file, path / f"{number}-{file.name}")

        return self._made("repository", copy)

    def base64(self) -> Path:
        """500 MB in which no word repeats: the worst case for a tokenizer's cache."""
        rng = random.Random(0)
        documents = ((str(i), base64.encodebytes(rng.randbytes(37_000)).decode()) for i in range(10_000))
        return self._made("base64.parquet", lambda path: _write_parquet(path, documents))

    def linux(self) -> Path:
        """A gigabyte of distinct C, from the Linux sources."""

        def documents(scratch: Path) -> Iterator[Document]:
            left = 10**9
            with tarfile.open(_from_debian(_linux_package(), "linux-source-*.tar.xz", scratch), "r|xz") as archive:
                for member in archive:
                    is_c = member.isfile() and member.name.endswith((".c", ".h"))
                    file = archive.extractfile(member) if is_c else None
                    if file:
                        yield member.name, file.read().decode(errors="replace")
                        left -= member.size
                    if left <= 0:
                        return

        return self._made("linux.parquet", lambda path: _write_parquet(path, documents(path.parent)))

    def _members(self) -> Iterator[tuple[str, str]]:
        """Each documentation comment, and the code that follows it."""
        for _, text in self.documents():
            for comment, code in re.findall(r"/\*\*(.*?)\*/(.*?)(?=/\*\*|\Z)", text, re.DOTALL):
                if comment.strip() and code.strip():
                    yield comment[:2000], code.strip()[:2000]

    def chats(self) -> Path:
        """Up to 60,000 chats of one to three exchanges, in which the user asks for the code of a comment."""
        members = self._members()
        rng = random.Random(0)

        def chat() -> list[dict[str, str]]:
            messages = []
            for comment, code in itertools.islice(members, rng.randint(1, 3)):
                messages.append({"role": "user", "content": comment})
                messages.append({"role": "assistant", "content": code})
            return messages

        records = ({"messages": messages} for messages in itertools.islice(iter(chat, []), 60_000))
        return self._made("chats.jsonl", lambda path: _write_lines(path, records))

    def large_repository(self) -> Path:
        """One repository of 100,000 small files, each with three members of a class."""
        members = itertools.cycle(f"/**{comment}*/\n{code}\n" for comment, code in self._members())
        files = (
            (f"p{number // 100}/C{number}.java", "".join(itertools.islice(members, 3))) for number in range(100_000)
        )
        return self._made("large-repository.parquet", lambda path: _write_parquet(path, files))

    def few_rows(self, count: int = 10, rows_in_group: int = _ROWS_IN_A_GROUP) -> Path:
        def write(path: Path) -> None:
            pq.write_table(pq.read_table(self.short_texts())[:count], path, row_group_size=rows_in_group)

        return self._made(f"short-{count}-by-{rows_in_group}.parquet", write)

    def deep_folder(self) -> Path:
        """Small files, ten to a folder, twenty folders deep."""

        def write(path: Path) -> None:
            members = itertools.cycle(comment + code for comment, code in self._members())
            for number, code in zip(range(DEEP_FILES), members, strict=False):
                chain, depth = divmod(number // 10, 20)
                folder = path.joinpath(f"module{chain}", *["package"] * depth)
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"C{number}.java").write_text(code)
            (path / ".gitignore").write_text("*.class\nbuild/\n/target\n**/generated/**\n")

        return self._made("deep", write)

    def short_texts(self) -> Path:
        texts = itertools.islice(itertools.cycle(comment + code for comment, code in self._members()), 300_000)
        return self._made("short.parquet", lambda path: _write_parquet(path, (("", text) for text in texts)))


def _from_debian(package: str, pattern: str, scratch: Path) -> Path:
    """One file of a Debian package, which is unpacked and not installed."""
    if not shutil.which("apt-get"):
        sys.exit(f"This needs Debian's {package}. Elsewhere, name a folder of Java files: make bench CORPUS=FOLDER")
    if subprocess.run(["apt-get", "download", package], cwd=scratch, check=False).returncode:
        sudo = [] if os.geteuid() == 0 else ["sudo"]
        subprocess.run([*sudo, "apt-get", "update"], check=True)
        subprocess.run(["apt-get", "download", package], cwd=scratch, check=True)
    subprocess.run(["dpkg-deb", "-x", next(scratch.glob("*.deb")), scratch / "package"], check=True)
    return next(path for path in (scratch / "package").rglob(pattern) if not path.is_symlink())


def _linux_package() -> str:
    """`linux-source` only points to the package of the current kernel."""
    depends = subprocess.run(["apt-cache", "depends", "linux-source"], capture_output=True, text=True, check=True)
    return re.findall(r"linux-source-[\d.]+", depends.stdout)[0]


def _package(document: Document) -> str:
    return document[0].rpartition("/")[0]


def _repository_row(name: str, number: int, documents: Iterable[Document]) -> dict[str, Any]:
    """A row of The Stack v3, with made-up labels."""
    labels = {"language": "Java", "is_vendor": False, "license_type": "permissive", "detected_licenses": ["MIT"]}
    files = [{"content": text, "size_bytes": len(text), "file_path": path, **labels} for path, text in documents]
    return {
        "repo_path": name,
        "repo_id": number,
        "commit_id": f"{number:040x}",
        "num_files": len(files),
        "github_metadata": {"stars": number % 100, "is_fork": False},
        "files": files,
    }


def _write_parquet(path: Path, documents: Iterable[Document]) -> None:
    schema = pa.schema([("path", pa.string()), ("content", pa.string())])
    records = ({"path": name, "content": text} for name, text in documents)
    with pq.ParquetWriter(path, schema) as writer:
        while True:
            group = list(itertools.islice(records, _ROWS_IN_A_GROUP))
            if not group:
                break
            writer.write_table(pa.Table.from_pylist(group, schema))


def _write_lines(path: Path, records: Iterable[object]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
