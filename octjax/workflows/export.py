"""`export`: a store in a form that other tools read."""

from pathlib import Path

from octjax.data.options import Location
from octjax.data.staging import staged_folder
from octjax.data.store import Store, open_store
from octjax.data.tfds_export import write_dataset


def export(source: Location | Store, out: Location, *, overwrite: bool = False) -> Path:
    """Writes a store as a TFDS dataset of ArrayRecord files, for `tfds.builder_from_directory(out)`."""
    store = open_store(source)
    with staged_folder(Path(out), "dataset", _holds_only_an_export, overwrite) as folder:
        write_dataset(store, folder)
    return Path(out)


def _holds_only_an_export(folder: Path) -> bool:
    described = {"dataset_info.json", "features.json", "metadata.json"}
    others = {file.name for file in folder.iterdir() if not file.match("octjax*.array_record-*")}
    return others == described and any(folder.glob("octjax*.array_record-*"))
