"""hf:NAME: a data set of the Hugging Face hub, or a folder laid out as one."""

from pathlib import Path
from typing import Any

from ...errors import NodeError, Transient, describe
from ...extras import how_to_install
from ...run.text import locate
from ..task import Rows
from .objects import read_object

_FILE_LOADERS = ("arrow", "csv", "json", "parquet", "text")


def read_hub(name: str, beside: Path, options: dict[str, Any], splits: tuple[str, ...]) -> Rows:
    """`options` go to `load_dataset`, which since version 4 runs no code of a data set's."""
    try:
        import datasets.config
    except ImportError:
        raise NodeError(f"{name} needs the datasets library. {how_to_install('hf')}") from None
    if options.get("trust_remote_code"):
        raise NodeError("tasks.options.trust_remote_code: a data set's own code is never run. Remove it.")
    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Else it reports even the loading of a local file.
    place = name.removeprefix("hf:")
    folder = locate(place, beside).absolute()
    if place in _FILE_LOADERS and "data_files" in options:
        options = options | {"data_files": _located(options["data_files"], beside)}
    elif folder.is_dir():
        place = str(folder)
    try:
        if any((folder / mark).exists() for mark in ("dataset_dict.json", "state.json")):
            data = _saved(datasets.load_from_disk(place), options)
        else:
            data = datasets.load_dataset(place, **options)
    except Exception as error:
        is_the_hubs = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
        raise (Transient if is_the_hubs else NodeError)(
            f"{name} cannot be loaded ({describe(error.__cause__ or error)}). Check its name and "
            "tasks.options, such as name and split; for a gated data set, run `hf auth login`."
        ) from None
    return read_object(name, data, splits)


def _saved(data: Any, options: dict[str, Any]) -> Any:
    if set(options) - {"split"} or (options and not (isinstance(data, dict) and options["split"] in data)):
        raise ValueError("the only option of a folder from save_to_disk is split, naming one that it has")
    return data[options["split"]] if options else data


def _located(files: Any, beside: Path) -> Any:
    """Relative to the run file, as every other path is."""
    if isinstance(files, dict):
        return {split: _located(each, beside) for split, each in files.items()}
    if isinstance(files, list):
        return [_located(each, beside) for each in files]
    return str(locate(files, beside).absolute()) if isinstance(files, str) and "://" not in files else files
