"""The page, as headless Chromium parses and draws it."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from tests.inspecting import support
from tests.inspecting.support import inspected

OUR_TAGS = "html head meta title style body header section div p ul ol li b i em span small h1 h2 h3 h4"
OUR_TAGS += " table tbody tr td details summary pre dl dt dd"


def chromium(page, *flags):
    browser = shutil.which("chromium")
    assert browser, "These tests need Chromium: apt-get install chromium"
    quiet = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    quiet += ["--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    quiet += ["--no-sandbox"] * (os.geteuid() == 0)
    words = [browser, "--headless", *quiet, f"--user-data-dir={page.parent / 'profile'}", *flags, page.as_uri()]
    return subprocess.run(words, capture_output=True, encoding="utf-8", check=True, timeout=600).stdout


class Dom(HTMLParser):
    """The tags and attribute names in a document, and the text in each element that has an id."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts, self.titles, self._id = set(), set(), {}, [], None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.attributes |= attributes.keys()
        self.titles.append(attributes.get("title", ""))
        self._id = attributes.get("id", self._id)

    def handle_data(self, data):
        self.texts[self._id] = self.texts.get(self._id, "") + data


@pytest.mark.slow
def test_markup_in_the_data_stays_text(made, tmp_path):
    inspected(made / "odd", "--html", tmp_path / "page.html")
    dom = Dom(chromium(tmp_path / "page.html", "--dump-dom"))
    assert dom.tags <= set(OUR_TAGS.split())  # So nothing runs, and nothing is fetched.
    assert dom.attributes <= {
        "lang",
        "charset",
        "http-equiv",
        "content",
        "name",
        "id",
        "class",
        "style",
        "title",
        "open",
    }
    assert "url(" not in dom.texts[None] and "@import" not in dom.texts[None]
    for section in "samples", "dropped":
        assert support.MARKUP in dom.texts[section] and r"\x1b[2J" in dom.texts[section]
        assert 'a"><marquee>' in dom.texts[section]
    assert any('a"><marquee>' in title for title in dom.titles)


@pytest.mark.slow
def test_the_page_draws_the_report(made, tmp_path):
    report = inspected(made / "packed", "--html", tmp_path / "page.html")
    flags = ["--dump-dom", f"--screenshot={tmp_path / 'page.png'}", "--window-size=1240,900", "--hide-scrollbars"]
    dom, counts = Dom(chromium(tmp_path / "page.html", *flags)), report["counts"]
    assert f"{counts['documents']['read']} documents read" in dom.texts["accounts"]
    assert f"{counts['rows']['total'] * 256:,} places in rows" in dom.texts["accounts"]
    assert f"from the source{counts['tokens']['source']:,}" in dom.texts["accounts"]
    assert all(reason in dom.texts["accounts"] and reason in dom.texts["dropped"] for reason in report["dropped"])
    assert f"all {counts['rows']['total']} rows" in dom.texts["fill"] and "<mask_1>" in dom.texts["samples"]

    # In the picture of the rows, middles take up about the share that they have of the tokens.
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))[:480, 630:]
    text, middle = ((pixels == colour).all(axis=2).sum() for colour in ((0x6D, 0x9B, 0xDC), (0xF2, 0xB2, 0x3E)))
    samples = inspected(made / "packed", "--samples", 24)["samples"]
    parts = [part for sample in samples for example in sample["examples"] for part in example["parts"]]
    share = sum(part["tokens"] for part in parts if part["role"] == "middle") / sum(part["tokens"] for part in parts)
    assert text > 50_000 and middle / (text + middle) == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize(("kind", "words"), [("examples", "Examples, one in a row"), ("chats", "not trained")])
def test_other_kinds_have_a_page(made, tmp_path, kind, words):
    inspected(made / kind, "--html", tmp_path / "page.html")
    assert words in Dom((tmp_path / "page.html").read_text()).texts["picture"]
