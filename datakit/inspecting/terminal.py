"""A report in the terminal. All of the data passes through `printable`, and none is read as markup."""

import math

from rich.console import Console
from rich.text import Text

from datakit.errors import printable
from datakit.inspecting.origins import TITLES, Breakdown
from datakit.inspecting.report import DecodedRow, DocumentRow, DroppedSamples, Histogram, OutputReport, shortened
from datakit.inspecting.rows import TextPart
from datakit.shards.manifest import TokenManifest
from datakit.wording import aligned, counted, one_line

_STYLES = {"sentinel": "bold magenta", "middle": "black on green", "joined": "green", "text": "", "untrained": "dim"}
_LEGEND = {"sentinel": "sentinel", "middle": "middle", "joined": "prefix and middle, with no sentinel between"}
_BAR_WIDTH = 40
_SHORT_BAR_WIDTH = 20
_DETAIL_WIDTH = 80


def show_report(report: OutputReport, full: bool) -> None:
    print(aligned(report.summary))
    manifest = report.manifest
    screen = _Screen(full, has_labels=isinstance(manifest, TokenManifest) and manifest.labels)
    for histogram in report.histograms.values():
        screen.show_histogram(histogram, report.split)
    for reason, dropped in report.dropped.items():
        screen.show_dropped(reason, dropped)
    for sample in report.samples:
        if isinstance(sample, DocumentRow):
            screen.show_document(sample)
        elif isinstance(manifest, TokenManifest):
            screen.show_row(sample, manifest.seq_len)
    rows = [sample for sample in report.samples if isinstance(sample, DecodedRow)]
    if rows:
        screen.show_legend({part.look for row in rows for example in row.examples for part in example.parts})


def show_breakdowns(breakdowns: list[Breakdown]) -> None:
    screen = _Screen(full=False, has_labels=False)
    for breakdown in breakdowns:
        screen.show_breakdown(breakdown)
    for folder in breakdowns[0].unlisted_data:
        print(one_line(f"Not included: {folder}, since datakit 0.1 did not list its documents."))


class _Screen:
    def __init__(self, full: bool, has_labels: bool) -> None:
        self._console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
        self._has_colour = self._console.color_system is not None and not self._console.no_color
        self._full = full
        self._has_labels = has_labels

    def show_histogram(self, histogram: Histogram, split: str) -> None:
        basis = f", from a sample of {counted(histogram.rows, 'row')}" if histogram.sampled else ""
        self._heading(f"{histogram.title} ({split}{basis})")
        most = max(each.count for each in histogram.bins)
        label_width = max(len(each.label) for each in histogram.bins)
        count_width = len(f"{most:,}")
        for each in histogram.bins:
            bar = self._bar(each.count / max(most, 1), _BAR_WIDTH)
            figures = f"  {each.label:>{label_width}}  {each.count:>{count_width},} "
            self._console.print(Text.assemble(figures, (bar, "cyan")))

    def show_breakdown(self, breakdown: Breakdown) -> None:
        """The names come last, since they can be of any length."""
        bars = breakdown.bars()
        whole = sum(bar.size for bar in bars)
        self._heading(f"{whole:,} {breakdown.unit} {TITLES[breakdown.by]}")
        width = max(len(f"{whole:,}"), len(breakdown.unit))
        self._console.print(Text(f"  {breakdown.unit:>{width}}   share   documents", "dim"))
        for name, documents, size, length in bars:
            count = "" if documents is None else f"{documents:,}"
            figures = f"  {size:>{width},}  {size / max(whole, 1):>6.1%}  {count:>10} "
            bar = self._bar(length, _SHORT_BAR_WIDTH).ljust(_SHORT_BAR_WIDTH)
            self._console.print(Text.assemble(figures, (bar, "cyan"), " ", one_line(name)))

    def show_dropped(self, reason: str, dropped: DroppedSamples) -> None:
        self._heading(f"Dropped as {reason}: {dropped.count:,}")
        for sample in dropped.samples:
            detail = " ".join((sample["detail"] or "").split())
            if sample.get("duplicate_of"):
                detail = f"duplicate of {sample['duplicate_of']}"
            elif len(detail) > _DETAIL_WIDTH and not self._full:
                detail = detail[:_DETAIL_WIDTH] + "…"
            self._console.print(Text.assemble(f"  {one_line(str(sample['source']))}  ", (one_line(detail), "dim")))

    def show_document(self, document: DocumentRow) -> None:
        self._heading(f"Row {document.row}: {document.source}")
        self._show_parts([TextPart("text", tokens=0, trained=True, text=document.text)])

    def show_row(self, row: DecodedRow, seq_len: int) -> None:
        self._heading(f"Row {row.row}: {row.tokens:,} of {seq_len:,} tokens")
        for example in row.examples:
            about = f"{example.source}, piece {example.piece}, {counted(example.tokens, 'token')}"
            if example.infilled:
                about += ", infilled"
            self._console.print(Text(one_line(about), "cyan"))
            self._show_parts(example.parts)

    def show_legend(self, looks: set[str]) -> None:
        if self._has_colour:
            entries = [Text(name, _STYLES[look]) for look, name in _LEGEND.items() if look in looks]
            if self._has_labels:
                entries += [Text("trained", "green"), Text("not trained", "dim")]
            self._console.print(Text.assemble("\n", Text("  ").join(entries)))
        elif self._has_labels:
            self._console.print("\n[[ and ]] enclose the tokens that are trained on.")

    def _bar(self, share: float, width: int) -> str:
        block = "█" if self._console.encoding.startswith("utf") else "#"
        return block * math.ceil(share * width)

    def _heading(self, text: str) -> None:
        self._console.print(Text("\n" + one_line(text), "bold"))

    def _show_parts(self, parts: list[TextPart]) -> None:
        """Each line gets a margin, so that no line of the data can be mistaken for one of ours."""
        text = Text()
        in_brackets = False
        for part in parts:
            if self._has_labels and not self._has_colour and part.trained != in_brackets:
                in_brackets = part.trained
                text.append("[[" if in_brackets else "]]")
            head, remark, tail = shortened(part.text, self._full)
            text.append(printable(head), self._style(part))
            text.append(remark, "dim italic")
            text.append(printable(tail), self._style(part))
        if in_brackets:
            text.append("]]")
        for line in text.split("\n"):
            self._console.print(Text.assemble(("  | ", "dim"), line))

    def _style(self, part: TextPart) -> str:
        style = _STYLES[part.look]
        if self._has_labels and not part.trained:
            return f"{style} dim".strip()
        if self._has_labels and part.look == "text":
            return "green"
        return style
