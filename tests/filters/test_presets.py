"""What `--filters code` and `strict` know by a path, and what `strict` knows by the content."""

import base64
import random
import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

import datakit
from datakit.arrays.ragged import from_texts
from datakit.filters.statistics import count_digits, measure, repeats_more_than
from tests import tokenizers as small
from tests.cleaning.support import dropped
from tests.outputs import jsonl

CODE = "".join(f"def get_{name}(self):\n    return self.{name}\n" for name in "abcdefghijklmnopqrstuvwxyz")
NOISE = random.Random(0).randbytes(1500)

BY_CODE = {
    "web/node_modules/left-pad/index.js": "vendored",
    "web\\node_modules\\a.js": "vendored",
    "vendor/github.com/pkg/errors/errors.go": "vendored",
    "lib/third_party/zlib/inflate.c": "vendored",
    "3rdparty/fmt/format.h": "vendored",
    "deps/lua/lapi.c": "vendored",
    "ios/Pods/Alamofire/Request.swift": "vendored",
    "static/jquery-3.7.1.js": "vendored",
    "gradlew": "vendored",
    "build-aux/config.guess": "vendored",
    ".venv/lib/python3.11/site-packages/six.py": "vendored",
    "env/bin/pip": "vendored",
    "tools/bin/activate.fish": "vendored",
    "static/app.min.js": "minified",
    **dict.fromkeys(["build/_deps/fmt-src/a.cc", "packages/Dapper.2.1.35/a.xml", "renv/library/a/a.R"], "vendored"),
    **dict.fromkeys(["dist/bundle.js", "static/app.js.map", ".next/a.js", "js/main.3f2a.chunk.js"], "generated"),
    **dict.fromkeys(["Manifest.toml", "Cartfile.resolved", ".pnp.cjs"], "lock_file"),
    **dict.fromkeys(["package-lock.json", "api/Cargo.lock", "poetry.lock", ".terraform.lock.hcl"], "lock_file"),
    **dict.fromkeys(["go.sum", "yarn.lock", "pnpm-lock.yaml", "packages.lock.json"], "lock_file"),
}
BY_STRICT = {
    **dict.fromkeys(["src/__generated__/Query.ts", "Form1.Designer.cs"], "generated"),
    **dict.fromkeys([".idea/workspace.xml", "shop/shop_pb2.py", "lib/model.g.dart"], "generated"),
    **dict.fromkeys(["vendors/models.py", "external/payments.py", "deps/database.py"], "vendored"),
}
OWN = [
    *("src/pages/vendor/List.tsx", "packages/core/a.ts", "manifest.toml", "src/bundle.js"),
    *("src/vendor.py", "src/vendor_list/a.py", "src/lock.py", "src/admin.js", "k8s/pods/a.go", ".env.example"),
    *("src/env.py", "app/deps/a/b.py", "src/cache/store.py", "src/main/java/com/shop/vendor/Vendor.java"),
    *("src/controls.js", "env/a.py", "venv/__init__.py", "app/views/vendor/index.erb", "screen-lock.json", None),
]


def reasons(tmp_path, files, command=datakit.clean, **options):
    """For pairs of a path and a text."""
    source = jsonl(tmp_path / "a.jsonl", [{"path": path, "content": text} for path, text in files])
    extra = {"dedup": "none"} if command is datakit.clean else {"tokenizer": small.folder("gpt2")}
    command(source, out=tmp_path / "out", overwrite=True, workers=1, **{"filters": "strict", **extra, **options})
    listed = dropped(tmp_path / "out")
    return [listed.get(f"a.jsonl:{row + 1}", {}).get("reason") for row in range(len(files))]


@pytest.mark.parametrize(("command", "filters"), [(datakit.infill, None), (datakit.clean, "strict")])
def test_paths(tmp_path, command, filters):
    expected = BY_CODE | (BY_STRICT if filters else dict.fromkeys(BY_STRICT)) | dict.fromkeys(OWN)
    files = [(path, CODE) for path in expected]
    assert dict(zip(expected, reasons(tmp_path, files, command, filters=filters), strict=True)) == expected
    assert not any(reasons(tmp_path, files, command, filters="none"))


def test_a_folder_or_file_that_is_named_is_wanted(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path / "shop"], check=True)
    package = tmp_path / "shop/vendor/left"
    (package / "node_modules").mkdir(parents=True)
    for name in ("a.py", "node_modules/b.py", "yarn.lock"):
        (package / name).write_text(CODE)

    def kept(source):
        manifest = datakit.clean(source, dedup="none", out=tmp_path / "out", overwrite=True, workers=1)
        return manifest["counts"]["documents"]["kept"]

    assert [kept(source) for source in (tmp_path / "shop", package.parent, package / "a.py", package)] == [0, 1, 1, 1]
    assert set(dropped(tmp_path / "out")) == {"node_modules/b.py", "yarn.lock"}


def test_contents(tmp_path):
    def rows(template, step):
        return "".join(template(NOISE[start : start + step]) + "\n" for start in range(0, len(NOISE), step))

    blob = base64.encodebytes(NOISE).decode()
    words = [f"{first}{second}: true\n" for first in CODE.split()[:90:3] for second in "abcdefghijklmnopqrstuvwxyz"]
    long_program = "".join(f"call_{word}" for word in words)
    cases = [
        ("a.java", "// Licence\n" * 25 + "// This file was mechanically generated: Do not edit!\n" + CODE, "generated"),
        ("a.py", f'{CODE}LOGO = """\n{blob}"""\n', "encoded_data"),
        ("a.py", f'{long_program}LOGO = """\n{blob}"""\n', None),
        ("a.c", rows(lambda data: "".join(f"0x{byte:02x}, " for byte in data), 12), "encoded_data"),
        ("a.java", rows(lambda data: '"' + "".join(f"\\u04{byte:02x}" for byte in data) + '" +', 10), "encoded_data"),
        ("a.dump", rows(lambda data: data.hex(" "), 16), "encoded_data"),
        ("a.c", ("/" * 80 + "\nint a1 = 12;\n") * 3 + CODE[:200], None),
        ("a.py", rows(lambda data: ", ".join(map(str, data)), 12), "mostly_numbers"),
        ("a.py", "PORT = 8080\nYEAR = 2026\n", None),
        ("a.py", CODE * 6, "repetitive"),
        ("a.py", CODE * 4, None),
        ("a.yaml", "".join(words[:513]), "data_file"),
        ("a.yaml", "".join(words[:512]), None),
        (".github/workflows/a.yaml", "".join(words[:513]), None),
        ("a.py", "x\n" * 100_001, "too_many_lines"),
        ("a.py", CODE + "# " + "\ufffd" * 20, "garbled"),
        ("a.py", CODE + "# \ufffd", None),
    ]
    assert reasons(tmp_path, [case[:2] for case in cases]) == [case[2] for case in cases]


def test_gitattributes_overrule_both_ways(tmp_path):
    files = {
        ".gitattributes": "api/** linguist-generated\nlibs/** linguist-vendored=true\n",
        "vendor/.gitattributes": "own/** -linguist-vendored\n",
        "api/client.py": CODE,
        "libs/six.py": CODE,
        "vendor/own/a.py": CODE,
        "vendor/other/a.py": CODE,
        "db/.gitattributes": "first.py linguist-generated=false\n",
        "db/first.py": "# Generated by Django 5.1\n" + CODE,
        "db/second.py": "# Generated by Django 5.1\n" + CODE,
    }
    for name, text in files.items():
        (tmp_path / "shop" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "shop" / name).write_text(text)
    expected = {"api/client.py": "generated", "db/second.py": "generated"}
    expected |= {"libs/six.py": "vendored", "vendor/.gitattributes": "vendored", "vendor/other/a.py": "vendored"}
    datakit.clean(tmp_path / "shop", filters="strict", dedup="none", out=tmp_path / "clean")
    datakit.infill(tmp_path / "shop", filters="strict", tokenizer=small.folder("gpt2"), out=tmp_path / "infill")
    for out in ("clean", "infill"):
        assert {source: row["reason"] for source, row in dropped(tmp_path / out).items()} == expected


@given(st.lists(st.text("a1é \t\n\r", max_size=30), max_size=4), st.sampled_from([0.1, 0.3, 0.6]))
def test_the_kernels_equal_plain_python(texts, share):
    expected = []
    for text in texts:
        lines = [line.lstrip().encode() for line in re.split("[\r\n]", text)]
        total = sum(map(len, lines))
        expected.append(total - sum(map(len, set(lines))) > share * total)
    ragged = from_texts(texts)
    assert repeats_more_than(share, ragged, measure(ragged).lines).tolist() == expected
    assert count_digits(ragged).tolist() == [text.count("1") for text in texts]
