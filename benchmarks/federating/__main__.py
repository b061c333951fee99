"""Times one job in this process: `python -m federating JOB RESULT` reads a pickle and writes JSON."""

import json
import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    job = pickle.loads(Path(sys.argv[1]).read_bytes())
    if job.is_flower:
        from federating.offline import keep_offline

        keep_offline()
        from federating.flower import measure
    else:
        from federating.ours import measure
    Path(sys.argv[2]).write_text(json.dumps(measure(job)))
