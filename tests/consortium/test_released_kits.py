"""The second release's kits, as real processes. `test_second_release.py` resumes their job without keys."""

import shutil
from datetime import date
from pathlib import Path

import pytest
from loopback import only_loopback

from octjax import consortium
from octjax.federation.network.kits import Kit
from octjax.federation.network.local import running

RELEASE = Path(__file__).parents[1] / "fixtures" / "second_release"


@pytest.mark.skipif(not only_loopback(), reason="FLARE runs only with loopback alone: make test-consortium")
def test_the_sites_join_their_coordinator_which_takes_up_its_job(tmp_path):
    last = date.fromisoformat(min(Kit.open(RELEASE / "kits" / "A").expires.values()))
    if not 0 < (last - date.today()).days <= 360:
        pytest.skip(f"the certificates are valid only for the 360 days up to {last}")
    with running(shutil.copytree(RELEASE, tmp_path / "release"), {"A": [], "B": []}) as parties:
        status = consortium.status(parties.kit())
    assert status.connected == ["A", "B"] and status.state in ("running", "finished")
