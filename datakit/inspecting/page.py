"""A report as one page, with no script and nothing to fetch. The template escapes every value."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from datakit import storage
from datakit.errors import DatakitError, UsageError, printable
from datakit.inspecting.origins import TITLES, Breakdown
from datakit.inspecting.report import DecodedRow, OutputReport, shortened
from datakit.shards.manifest import Manifest, TokenManifest
from datakit.wording import counted

_DROP_SHADES = 4


class _Share(NamedTuple):
    name: str
    number: int
    css_class: str


def write_page(
    path: str, report: OutputReport, picture: list[DecodedRow], breakdowns: list[Breakdown], full: bool
) -> None:
    """The page of an output. `picture` holds the rows that are drawn as stripes."""
    rows = [row for row in (*picture, *report.samples) if isinstance(row, DecodedRow)]
    _write(
        path,
        folder=report.folder,
        breakdowns=breakdowns,
        report=report,
        manifest=report.manifest,
        has_labels=isinstance(report.manifest, TokenManifest) and report.manifest.labels,
        picture=picture,
        looks={part.look for row in rows for example in row.examples for part in example.parts},
        tiles=_tiles(report.manifest),
        accounts=_accounts(report.manifest),
        shortened=lambda text: shortened(text, full),
    )


def write_run_page(path: str, folder: str, breakdowns: list[Breakdown]) -> None:
    """The page of a trainer's folder, which shows only what the model was trained on."""
    _write(path, folder=folder, breakdowns=breakdowns, report=None)


def _write(path: str, **values: Any) -> None:
    path = storage.normalize(path)
    if os.path.isdir(path):
        raise UsageError(f"--html {path} is a folder. Name a file, such as {storage.join(path, 'inspect.html')}.")
    if os.path.isfile(path) and os.path.getsize(path) and not path.lower().endswith((".html", ".htm")):
        raise UsageError(f"--html {path} would replace a file that is not a page. Name one that ends in .html.")
    page = templates().get_template("page.html").render(titles=TITLES, **values)
    try:
        storage.write_bytes(path, page.encode())
    except OSError as error:
        raise DatakitError(f"{path}: cannot be written ({error.strerror or error}). Name another file.") from None


def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": "{:,}".format, "share": _percentage, "counted": counted}
    return environment


def _percentage(part: float, whole: float) -> str:
    """Never 0% for something, nor 100% for less than all."""
    share = part / whole if whole else 0.0
    if 0 < share < 0.0001:
        return "<0.01%"
    if 0.9999 < share < 1:
        return ">99.99%"
    return f"{share:.2%}"


def _tiles(manifest: Manifest) -> list[tuple[str, str]]:
    """The headline figures, each with its caption."""
    captions = {"documents.kept": "documents kept", "documents.dropped": "documents dropped"}
    if manifest.count("credentials.replaced"):
        captions["credentials.replaced"] = "credentials replaced"
    if isinstance(manifest, TokenManifest):
        captions |= {"tokens.out": "tokens", "examples.total": "examples"}
    tiles = [(f"{manifest.count(name):,}", caption) for name, caption in captions.items()]
    if isinstance(manifest, TokenManifest) and manifest.kind == "packed":
        tiles.append((_percentage(manifest.fill, 1), f"fill of {counted(manifest.count('rows.total'), 'row')}"))
        tiles.append((f"{manifest.count('examples.cut'):,}", "examples cut"))
    return tiles


def _accounts(manifest: Manifest) -> dict[str, list[_Share]]:
    """For each total, the shares that add up to it."""
    documents = [_Share("kept", manifest.count("documents.kept"), "text")]
    for number, (reason, count) in enumerate(manifest.dropped.items()):
        documents.append(_Share(reason, count, f"drop{number % _DROP_SHADES}"))
    accounts = {"documents read": documents}
    if isinstance(manifest, TokenManifest):
        accounts |= _token_accounts(manifest)
    return {name: [share for share in shares if share.number] for name, shares in accounts.items()}


def _token_accounts(manifest: TokenManifest) -> dict[str, list[_Share]]:
    accounts = {}
    if manifest.formats:
        infilled = manifest.count("examples.infilled")
        plain = manifest.count("examples.total") - infilled
        accounts["examples"] = [_Share("plain", plain, "text"), _Share("infilled", infilled, "middle")]

    written = manifest.count("tokens.out")
    source = manifest.count("tokens.source")
    tokens = [_Share("from the source", source, "text"), _Share("sentinels", written - source, "sentinel")]
    if manifest.kind == "packed":
        padding = manifest.count("rows.total") * manifest.seq_len - written
        accounts["places in rows"] = [*tokens, _Share("padding", padding, "padding")]
    else:
        accounts["tokens"] = tokens

    trained = manifest.count("tokens.trained")
    if trained:
        untrained = written - trained
        accounts["tokens written"] = [_Share("trained", trained, "text"), _Share("others", untrained, "untrained")]
    return accounts
