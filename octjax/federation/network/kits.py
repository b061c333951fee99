"""A kit: the folder that lets one party into one consortium.

kit.json   the party's name, the coordinator's address and the sites' names
keys/      its key and certificate for TLS, the consortium's root certificate, and a site's own key
site.json  in a site's kit, its rules
"""

import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from octjax.common.files import Location, local_path
from octjax.errors import BadOption, InputError
from octjax.federation.network.flare import ROOT, SERVER, Address, Line, flare
from octjax.ingest.staging import staged_folder

FILE, KEYS = "kit.json", "keys"
COORDINATOR, ORGANISER = "coordinator", "organiser"
FORMAT_VERSION = 1
_HOST = r"([A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?\.)*[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?"


@dataclass(frozen=True)
class Kit:
    path: Path
    name: str
    address: Address
    sites: tuple[str, ...]
    expires: dict[str, str]
    """The last day of each party's certificate."""

    @classmethod
    def open(cls, location: Location, role: str = "") -> "Kit":
        """Refuses another `role`'s kit, if one is named: `COORDINATOR`, `ORGANISER` or "site"."""
        path = local_path(location).absolute()
        try:
            fields = json.loads((path / FILE).read_bytes())
            kit = cls(
                path, fields["name"], Address(*fields["address"]), tuple(fields["sites"]), fields["expires"]
            )
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{path} is not a kit. Give a party's folder from `octjax consortium init`.", "bad-kit"
            ) from None
        if fields.get("format_version") != FORMAT_VERSION:
            raise InputError(f"{path} was made by a later octjax. Upgrade octjax to use it.", "later-format")
        if role and role != (own := "site" if kit.name in kit.sites else kit.name):
            raise InputError(f"{path} is the {own}'s kit, and this command needs the {role}'s.", "bad-kit")
        return kit

    @property
    def keys(self) -> Path:
        return self.path / KEYS

    def dial(self) -> closing[Line]:
        return closing(Line(self.address, self.keys, self.name))


def init(sites: Sequence[str], address: str, out: Location) -> dict[str, Path]:
    """Makes a kit for each party, and returns their folders by name."""
    sites, parsed = _checked_sites(sites), _checked_address(address)
    parties = [COORDINATOR, ORGANISER, *sites]
    with (
        staged_folder(Path(out), "kits") as folder,
        tempfile.TemporaryDirectory(dir=folder.parent) as scratch,
    ):
        made = _provision(parties, parsed, Path(scratch))
        expires = {name: _last_day(made / name / "startup" / "client.crt") for name in parties}
        for name in parties:
            (folder / name).mkdir(mode=0o700)
            shutil.copytree(made / name / "startup", folder / name / KEYS)
            fields = {"format_version": FORMAT_VERSION, "name": name, "address": parsed, "sites": sites}
            (folder / name / FILE).write_text(
                json.dumps(fields | {"expires": expires}, indent=2) + "\n", "utf-8"
            )
        for file in (made / SERVER / "startup").iterdir():
            if file.name != ROOT:
                shutil.copy2(file, folder / COORDINATOR / KEYS)
    return {name: local_path(out) / name for name in parties}


def _provision(parties: Sequence[str], address: Address, folder: Path) -> Path:
    """Has FLARE make the certificates, and returns the folder that has a subfolder for each party."""
    participants = [{"name": SERVER, "type": "server", "org": "octjax", "default_host": address.host}]
    participants += [{"name": name, "type": "client", "org": "octjax"} for name in parties]
    project = {"api_version": 3, "name": "octjax", "participants": participants}
    builders = [flare("lighter.impl.workspace").WorkspaceBuilder(), flare("lighter.impl.cert").CertBuilder()]
    provisioner = flare("lighter.provisioner").Provisioner(str(folder), builders)
    errors: list[str] = []
    quiet = SimpleNamespace(
        **dict.fromkeys(("debug", "info", "warning"), lambda _: None), error=errors.append
    )
    provisioner.provision(flare("lighter.provision").prepare_project(project), logger=quiet)
    if errors:
        raise InputError(f"FLARE could not make the certificates: {errors[0]}", "bad-kit")
    return folder / "octjax" / "prod_00"


def _last_day(certificate: Path) -> str:
    return flare("lighter.utils").load_crt(str(certificate)).not_valid_after_utc.date().isoformat()


def _checked_sites(sites: Sequence[str]) -> list[str]:
    names = [sites] if isinstance(sites, str) else list(sites)
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}", name) or name.lower() in (
            SERVER,
            COORDINATOR,
            ORGANISER,
        ):
            raise BadOption(
                f"{name!r} cannot name a site. Use up to 40 letters a to z, digits, - and _, and not "
                f"{SERVER}, {COORDINATOR} or {ORGANISER}."
            )
    if len({name.lower() for name in names}) < max(len(names), 2):
        raise BadOption(
            f"A consortium needs two or more sites with different names, unlike {', '.join(names)}."
        )
    return sorted(names)


def _checked_address(address: str) -> Address:
    if (
        not (match := re.fullmatch(rf"(?P<host>{_HOST}):(?P<port>[0-9]+)", address))
        or not 0 < int(match["port"]) < 2**16
    ):
        raise BadOption(
            f"The address is a host's name or IPv4 number and a port, as in 127.0.0.1:8002, not {address!r}."
        )
    return Address(match["host"], int(match["port"]))
