"""Datasets on the Hugging Face hub. `datasets` says which files a config and split have; our readers read them."""

import os
import re
from typing import Any

from msgspec.structs import replace

from datakit import languages
from datakit.errors import DatakitError, require, suggest
from datakit.sources.formats import DATA_EXTENSIONS
from datakit.sources.inputs import HUB_CACHED, HUB_STREAMED, Input
from datakit.sources.settings import SourceSettings
from datakit.wording import first_line


def could_be_name(source: str) -> bool:
    """Whether a source that is no local path is worth asking the hub about."""
    owner, slash, _ = source.partition("/")
    is_file = source.lower().endswith(DATA_EXTENSIONS) or ("." in source and languages.of_path(source) is not None)
    is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source, re.ASCII) is not None
    return is_name and not is_file and not (slash and os.path.isdir(owner))


def resolve(name: str, settings: SourceSettings) -> tuple[str, dict[str, str] | None]:
    """The URL of the dataset at one commit, and each file's split: None where only a loading script knows them."""
    info = _info(name, settings.revision)
    root = f"{HUB_STREAMED}{info.id}@{info.sha}"
    if any(file.rfilename == info.id.rpartition("/")[2] + ".py" for file in info.siblings or ()):
        return root, None
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # Or `datasets` reports each use to another host.
    datasets = require("datasets", "hub")
    try:
        builder = datasets.load_dataset_builder(info.id, settings.subset, revision=info.sha)
    except Exception as error:  # It raises a dozen kinds, for the card, the layout and the network.
        cause = first_line(error)
        listed = re.search(r"\['(.*?)'\]", str(error))
        if listed and re.search("BuilderConfig|Config name is missing", cause):
            raise no_such_subset(name, settings.subset, listed[1].split("', '")) from None
        raise DatakitError(f"{name}: cannot be opened ({cause}). Try again, or name a local clone of it.") from None
    splits = {}
    for split, urls in builder.config.data_files.items():
        for url in urls:
            if not url.startswith(root + "/"):
                raise DatakitError(f"{name}: keeps its data elsewhere, at {url}. Name that as the source.")
            splits[url.removeprefix(root + "/")] = str(split)
    return root, splits


def _info(name: str, revision: str | None) -> Any:
    from huggingface_hub import HfApi, errors

    try:
        return HfApi().dataset_info(name, revision=revision, timeout=20)
    except errors.RevisionNotFoundError:
        raise DatakitError(f'{name}: no revision "{revision}" on the hub. Check --revision.') from None
    except errors.GatedRepoError:
        raise DatakitError(f"{name}: a gated dataset. Accept its terms on the hub, and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "nor a dataset on the hub. Check the name, or set HF_TOKEN if it is private."
    except Exception as error:  # Its HTTP library, and so the kind of a network error, differs between releases.
        cause = f"and the hub cannot be asked for a dataset of that name ({first_line(error)}). "
        cause += "Check the path, or the network."
    raise DatakitError(f"{name}: no such file or folder, {cause}")


def no_such_subset(name: str, subset: str | None, known: list[str]) -> DatakitError:
    if subset is None:
        return DatakitError(f"{name}: has several configs. Choose one with --subset: {', '.join(known)}.")
    return DatakitError(f'{name}: no config "{subset}" for --subset. {suggest(subset, known)}')


def streamed(input: Input) -> Input:
    """For a look into a file on the hub without fetching it whole."""
    return replace(input, location=input.location.replace(HUB_CACHED, HUB_STREAMED))


def fetched(location: str) -> str:
    """Where an input can be opened. One that is read from the hub's cache is downloaded first."""
    if not location.startswith(HUB_CACHED):
        return location
    from huggingface_hub import hf_hub_download, utils

    name, _, rest = location.removeprefix(HUB_CACHED).partition("@")
    commit, _, path = rest.partition("/")
    utils.disable_progress_bars()
    try:
        return str(hf_hub_download(name, path, repo_type="dataset", revision=commit))
    except Exception as error:
        way_out = "Check the network, HF_TOKEN and the room on disk, then run the command again."
        raise DatakitError(f"{name}: cannot fetch {path} ({first_line(error)}). {way_out}") from None
