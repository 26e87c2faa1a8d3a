"""A stage's errors and warnings name its own command's flags. Under `adapt` they also say where those go."""

import contextlib
import logging
import re
from collections.abc import Iterator

from datakit.adapting.settings import AdaptSettings
from datakit.errors import DatakitError
from datakit.settings import fields, flag

log = logging.getLogger("datakit")


@contextlib.contextmanager
def advising(stage: str) -> Iterator[None]:
    def advise(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING:
            record.msg = _with_place_of_flags(record.getMessage(), stage)
            record.args = ()
        return True

    log.addFilter(advise)
    try:
        yield
    except DatakitError as error:
        error.args = (_with_place_of_flags(str(error), stage),)
        raise
    finally:
        log.removeFilter(advise)


def _with_place_of_flags(message: str, stage: str) -> str:
    named = set(re.findall(r"(?<= )--[a-z][a-z0-9-]*", message))
    own = {flag(field) for field in fields([AdaptSettings])}
    if named <= own:
        return message
    return f"{message} (This stage's flags go under [{stage}] in a --config file.)"
