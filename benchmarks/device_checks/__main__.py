"""Runs one part in this process: `python -m device_checks MODULE:FUNCTION ARGUMENTS ROWS`.

The function is given the arguments, which are JSON, and each row that it yields is a line of the file ROWS.
"""

import faulthandler
import json
import pkgutil
import signal
import sys
from pathlib import Path

import throughput  # noqa: F401  (it finds octjax)

if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=False)  # a late part is asked where it is
    function, arguments, rows = sys.argv[1:]
    with Path(rows).open("a", encoding="utf-8") as file:
        for row in pkgutil.resolve_name(function)(**json.loads(arguments)):
            print(json.dumps(row), file=file, flush=True)
