"""The keys of the second release's kits still let a site reach its coordinator."""

from datetime import date
from pathlib import Path

import pytest
from loopback import only_loopback

from octjax.consortium.kits import COORDINATOR, Kit
from octjax.federation.transports.flare import listening

KITS = Path(__file__).parents[1] / "fixtures" / "second_release" / "kits"


@pytest.mark.skipif(not only_loopback(), reason="FLARE runs only with loopback alone: make test-consortium")
def test_a_site_is_known_by_its_certificate():
    pytest.importorskip("nvflare", reason="needs the consortium extra")
    coordinator, site = Kit.open(KITS / COORDINATOR), Kit.open(KITS / "A")
    last = date.fromisoformat(min(site.expires.values()))
    if not 0 < (last - date.today()).days <= 360:
        pytest.skip(f"the certificates are valid for the 360 days up to {last}")
    with (
        listening(coordinator.address, coordinator.keys, lambda sender, _: sender.encode()),
        site.dial() as call,
    ):
        assert call(b"who am I?") == b"A"
