"""Earlier names for what `octjax.inference.sources` holds."""

from octjax.common.files import Location
from octjax.inference.sources import Source
from octjax.inference.sources import relative_paths as relative_paths
from octjax.inference.sources import way_to as way_to
from octjax.storage.run import Run


def locate(source: Location) -> str:
    return str(Source.parse(source).located())


def places(source: str, run: Run) -> list[str]:
    return list(map(str, Source.parse(source).places(run)))
