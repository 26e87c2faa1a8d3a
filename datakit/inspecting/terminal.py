"""A report in the terminal. All of the data passes through `printable`, and none is read as markup."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from datakit.errors import printable
from datakit.inspecting.decoding import Json, look, shortened
from datakit.inspecting.summary import aligned, one_line

_STYLES = {"sentinel": "bold magenta", "middle": "black on green", "joined": "green", "text": "", "untrained": "dim"}
_BAR = 40


def _console() -> Console:
    return Console(soft_wrap=True, highlight=False, markup=False, emoji=False)


def show_lines(lines: Sequence[tuple[str, str]]) -> None:
    print(aligned(lines))


def show_report(report: Json, full: bool) -> None:
    console = _console()
    show_lines(report["summary"])
    for histogram in report["histograms"].values():
        basis = f", from a sample of {histogram['rows']:,} rows" if histogram["sampled"] else ""
        _heading(console, f"{histogram['title']} ({report['split']}{basis})")
        most, width = max(bin["count"] for bin in histogram["bins"]), max(len(b["label"]) for b in histogram["bins"])
        block = "█" if console.encoding.startswith("utf") else "#"
        for bin in histogram["bins"]:
            bar = (block * -(-_BAR * bin["count"] // max(most, 1)), "cyan")
            console.print(Text.assemble(f"  {bin['label']:>{width}}  {bin['count']:>{len(f'{most:,}')},} ", bar))
    for reason, entry in report["dropped"].items():
        _heading(console, f"Dropped as {reason}: {entry['count']:,}")
        for sample in entry["samples"]:
            original = sample.get("duplicate_of")
            detail = " ".join((f"duplicate of {original}" if original else sample["detail"] or "").split())
            detail = detail if full or original or len(detail) <= 80 else detail[:80] + "…"
            console.print(Text.assemble(f"  {one_line(sample['source'])}  ", (printable(detail), "dim")))
    for sample in report["samples"]:
        if report["kind"] == "documents":
            _heading(console, f"Row {sample['row']}: {sample['source']}")
            _show_parts(console, [{"role": "text", "trained": True, "text": sample["text"]}], False, full)
            continue
        _heading(console, f"Row {sample['row']}: {sample['tokens']:,} of {report['seq_len']:,} tokens")
        for example in sample["examples"]:
            about = f"{example['source']}, piece {example['piece']}, {example['tokens']:,} tokens"
            console.print(Text(one_line(about + ", infilled" * example["infilled"]), "cyan"))
            _show_parts(console, example["parts"], report["labels"], full)
    if report["samples"] and report["kind"] != "documents":
        _show_legend(console, report)


def _heading(console: Console, text: str) -> None:
    console.print(Text("\n" + one_line(text), "bold"))


def _coloured(console: Console) -> bool:
    return console.color_system is not None and not console.no_color


def _show_parts(console: Console, parts: list[Json], labels: bool, full: bool) -> None:
    """Behind a margin, so that no line of the data can pass for one of ours."""
    text, marking = Text(), False
    for part in parts:
        style = _STYLES[look(part)]
        if labels and _coloured(console):
            style += " not dim green" * (part["role"] != "sentinel") if part["trained"] else " dim"
        elif labels and part["trained"] != marking:
            text.append("[[" if (marking := part["trained"]) else "]]")
        head, remark, tail = shortened(part["text"], full)
        for words, own in ((head, style), (remark, "dim italic"), (tail, style)):
            text.append(printable(words), own.strip())
    text.append("]]" * marking)
    for line in text.split("\n"):
        console.print(Text.assemble(("  | ", "dim"), line))


def _show_legend(console: Console, report: Json) -> None:
    if not _coloured(console):
        if report["labels"]:
            console.print("\n[[ and ]] enclose the tokens that are trained on.")
        return
    parts = (part for sample in report["samples"] for example in sample["examples"] for part in example["parts"])
    looks = {look(part) for part in parts}
    names = {"sentinel": "sentinel", "middle": "middle", "joined": "prefix and middle, with no sentinel between"}
    entries = [Text(name, _STYLES[key]) for key, name in names.items() if key in looks]
    if report["labels"]:
        entries += [Text("trained", "green"), Text("not trained", "dim")]
    console.print(Text.assemble("\n", Text("  ").join(entries)))


def show_step(batch: Json) -> None:
    sources, mixed = batch["sources"], len(batch["mix"]) > 1
    total = sum(source["tokens"] for source in sources)
    print(
        f"Step {batch['step']}, which is loader.batch({batch['loader_step']}): {len(batch['rows']):,} rows, "
        f"{total:,} tokens from {len(sources):,} documents\n\n{'tokens':>9} {'share':>6}  source (rows, for --row)"
    )
    for source in sources:
        where = f"{source['folder']}: " * mixed + ", ".join(map(str, source["rows"]))
        print(one_line(f"{source['tokens']:>9,} {source['tokens'] / total:>6.1%}  {source['source']} ({where})"))
