"""A report as one page, with no script and nothing to fetch. The template escapes every value."""

import os
from pathlib import Path
from typing import Any

import jinja2

from datakit import storage
from datakit.errors import DatakitError, UsageError, printable
from datakit.inspecting.decoding import Json, look, shortened

Share = tuple[str, int, str]  # A name, a count and a CSS class.

_DROP_SHADES = 4


def write_page(path: str, report: Json, picture: list[Json], full: bool) -> None:
    path = storage.normalize(path)
    if os.path.isdir(path):
        raise UsageError(f"--html {path} is a folder. Name a file, such as {storage.join(path, 'inspect.html')}.")
    if os.path.isfile(path) and os.path.getsize(path) and not path.lower().endswith((".html", ".htm")):
        raise UsageError(f"--html {path} would replace a file that is not a page. Name one that ends in .html.")
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"number": "{:,}".format, "share": _share, "look": look}
    looks = {look(p) for row in picture + report["samples"] for e in row.get("examples", ()) for p in e["parts"]}
    page = templates.get_template("page.html").render(
        report=report,
        picture=picture,
        looks=looks,
        tiles=_tiles(report),
        accounts=_accounts(report),
        shortened=lambda text: shortened(text, full),
    )
    try:
        storage.write_bytes(path, page.encode())
    except OSError as error:
        raise DatakitError(f"{path}: cannot be written ({error.strerror or error}). Name another file.") from None


def _share(part: float, whole: float) -> str:
    """Never 0% for something, nor 100% for less than all."""
    share = part / whole if whole else 0.0
    return "<0.01%" if 0 < share < 0.0001 else ">99.99%" if 0.9999 < share < 1 else f"{share:.2%}"


def _tiles(report: Json) -> list[tuple[str, str]]:
    counts = report["counts"]
    tiles = [(f"{counts['documents']['kept']:,}", "documents kept")]
    tiles.append((f"{sum(counts['documents']['dropped'].values()):,}", "documents dropped"))
    if report["kind"] != "documents":
        tiles += [(f"{counts['tokens']['out']:,}", "tokens"), (f"{counts['examples']['total']:,}", "examples")]
    if "rows" in counts:
        tiles.append((_share(counts["rows"]["fill"], 1), f"fill of {counts['rows']['total']:,} rows"))
        tiles.append((f"{counts['examples']['cut']:,}", "examples cut"))
    return tiles


def _accounts(report: Json) -> list[dict[str, Any]]:
    """Totals, each with the shares that add up to it."""
    counts = report["counts"]
    drops = [(reason, e["count"], f"drop{i % _DROP_SHADES}") for i, (reason, e) in enumerate(report["dropped"].items())]
    accounts: dict[str, list[Share]] = {"documents read": [("kept", counts["documents"]["kept"], "text"), *drops]}
    if report["kind"] != "documents":
        tokens, examples = counts["tokens"], counts["examples"]
        if report["formats"]:
            infilled = examples.get("infilled", 0)
            accounts["examples"] = [("plain", examples["total"] - infilled, "text"), ("infilled", infilled, "middle")]
        shares = [("from the source", tokens["source"], "text"), ("sentinels", tokens["sentinels"], "sentinel")]
        if "rows" in counts:
            padding = counts["rows"]["total"] * report["seq_len"] - tokens["out"]
            accounts["places in rows"] = [*shares, ("padding", padding, "padding")]
        else:
            accounts["tokens"] = shares
        if tokens.get("truncated"):
            accounts["source tokens"] = [
                ("kept", tokens["source"], "text"),
                ("truncated", tokens["truncated"], "drop0"),
            ]
        if "trained" in tokens:
            rest = tokens["out"] - tokens["trained"]
            accounts["tokens written"] = [("trained", tokens["trained"], "text"), ("others", rest, "untrained")]
    return [
        {"name": name, "total": sum(share[1] for share in shares), "shares": [share for share in shares if share[1]]}
        for name, shares in accounts.items()
    ]
