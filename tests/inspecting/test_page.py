"""The page, as an HTML parser reads it."""

import re
from html.parser import HTMLParser

import pytest

from tests.inspecting import support
from tests.inspecting.support import inspected

OUR_TAGS = "html head meta title style body header section div p ul ol li b i em span small h1 h2 h3 h4"
OUR_TAGS += " table tbody tr td details summary pre dl dt dd"
OUR_ATTRIBUTES = "lang charset http-equiv content name id class style title open"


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


def test_markup_in_the_data_stays_text(made, tmp_path):
    inspected(made / "odd", "--html", tmp_path / "page.html")
    dom = Dom((tmp_path / "page.html").read_text())
    assert dom.tags <= set(OUR_TAGS.split())  # So nothing runs, and nothing is fetched.
    assert dom.attributes <= set(OUR_ATTRIBUTES.split())
    assert "url(" not in dom.texts[None] and "@import" not in dom.texts[None]
    for section in "samples", "dropped":
        assert support.MARKUP in dom.texts[section] and r"\x1b[2J" in dom.texts[section]
        assert 'a"><marquee>' in dom.texts[section]
    assert 'a"><marquee>' in dom.texts["by-file"]
    assert any('a"><marquee>' in title for title in dom.titles)


def test_the_page_draws_the_report(made, tmp_path):
    report = inspected(made / "packed", "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    dom = Dom(page)
    counts = report["counts"]
    assert f"{counts['documents']['read']} documents read" in dom.texts["accounts"]
    assert f"{counts['rows']['total'] * 256:,} places in rows" in dom.texts["accounts"]
    assert f"from the source{counts['tokens']['source']:,}" in dom.texts["accounts"]
    assert all(reason in dom.texts["accounts"] and reason in dom.texts["dropped"] for reason in report["dropped"])
    assert f"all {counts['rows']['total']} rows" in dom.texts["fill"] and "<mask_1>" in dom.texts["samples"]

    # In the picture of the rows, each middle is as wide as it has tokens.
    picture = page[page.index('id="picture"') : page.index('id="length"')]
    drawn = map(int, re.findall(r'class="middle" style="flex-grow: (\d+)"', picture))
    samples = inspected(made / "packed", "--samples", 10_000)["samples"]
    shown_rows = set(map(int, re.findall(r'title="row (\d+)', picture)))
    examples = [example for sample in samples if sample["row"] in shown_rows for example in sample["examples"]]
    middles = [part["tokens"] for example in examples for part in example["parts"] if part["role"] == "middle"]
    assert sorted(drawn) == sorted(middles) != []


@pytest.mark.parametrize(("kind", "words"), [("examples", "Examples, one in a row"), ("chats", "not trained")])
def test_other_kinds_have_a_page(made, tmp_path, kind, words):
    inspected(made / kind, "--html", tmp_path / "page.html")
    assert words in Dom((tmp_path / "page.html").read_text()).texts["picture"]
