"""What zip and tar archives share: which members are documents, and their names."""

import logging
import re

from datakit.errors import DatakitError
from datakit.languages import Selection
from datakit.sources import files, layouts
from datakit.sources.batches import Row
from datakit.sources.inputs import TABLES, Input, format_of, valid_name, without_compression
from datakit.sources.settings import SourceSettings
from datakit.sources.walking import SKIPPED


class Members:
    """Is shown an archive's files in order. Nothing is ever unpacked to disk, so a name is only a name."""

    def __init__(self, input: Input, settings: SourceSettings) -> None:
        self.input = input
        self.settings = settings
        self.selection = Selection(settings.lang)
        self.repository = without_compression(input.name.rpartition("/")[2]).rsplit(".", 1)[0]
        self._seen: dict[str, int] = {}
        self._table: str | None = None
        self._has_other_files = False

    def admit(self, name: str) -> tuple[str, str] | None:
        """The source and the path of a member, or None if it is not a document."""
        path = valid_name(re.sub(r"^(?:\.?/)+", "", name.replace("\\", "/")))
        names = path.split("/")
        if not SKIPPED.isdisjoint(names) or names[-1].startswith("._"):  # The latter are macOS's attribute files.
            return None
        if not self._has_other_files and not layouts.is_housekeeping(path):
            if format_of(path) in TABLES and layouts.data_among([path], self.settings):
                self._table = path
            else:
                self._has_other_files = True
        if not self.selection.wants(path):
            return None
        count = self._seen[path] = self._seen.get(path, 0) + 1
        return f"{self.input.name}/{path}" + (f":{count}" if count > 1 else ""), path

    def finish(self) -> None:
        if self._table and not self._has_other_files:
            raise DatakitError(
                f"{self.input.name}: holds data files such as {self._table}, and archives are read as source files. "
                "Unpack it, and name the folder."
            )
        if not self._seen:
            logging.getLogger("datakit").warning("%s: no matching file in this archive.", self.input.name)

    def wanted_bytes(self, size: int) -> int:
        return files.SNIFF if size > self.settings.max_document_bytes else size + 1

    def document(self, source: str, path: str, data: bytes, size: int) -> Row:
        return files.document(source, data, size, path, self.repository, self.selection, self.settings)
