"""An address such as gs://bucket is refused wherever a path is taken, before anything is written."""

import re
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from causes import refused

import octjax
from octjax.common.files import local_path
from octjax.errors import InputError

FIXTURES = Path(__file__).parent / "fixtures"
REFUSAL = "gs://b/x.* is an address.*mounted bucket"
EVALUATE = "evaluate --config label_efficiency:smoke --label stage"
COMMANDS = [
    "demo --smoke --workdir gs://b/x",
    "simulate oct --patients 1 --out gs://b/x",
    "prepare {scans} --out gs://b/x",
    "prepare gs://b/x --out new/store",
    "prepare north={scans} south=gs://b/x --out new/store",
    "prepare tfds:gs://b/x --out new/store",
    "prepare {scans} --root gs://b/x --out new/store",
    "prepare {scans} --labels gs://b/x.csv --out new/store",
    "inspect gs://b/x",
    "pretrain --config simclr:smoke --data gs://b/x --workdir run",
    "pretrain --config simclr:smoke --data {store} --workdir gs://b/x",
    "train --config supervised:smoke --label stage --data {store} --workdir gs://b/x",
    "federate --config simclr:smoke --data {store} --workdir gs://b/x",
    EVALUATE + " --data {store} --encoder a={run} --workdir gs://b/x",
    EVALUATE + " --data {store} --encoder a={run} --test-data gs://b/x --workdir run",
    EVALUATE + " --data {store} --trained a=gs://b/x --workdir run",
    "embed --encoder {run} --data gs://b/x --out features.npz",
    "predict --model gs://b/x --data {store} --out risks.csv",
    "export {run} --out gs://b/x.safetensors",
    "export {store} --out gs://b/x",
    "export gs://b/x --out weights.safetensors",
    "embed --encoder gs://b/x --data {store} --out features.npz",
    "embed --encoder simclr:gs://b/x.pth --data {store} --out features.npz",
    "embed --encoder {run} --data {store} --out gs://b/x.npz",
    "predict --model {run} --data {store} --out gs://b/x.csv",
    "pretrain --config gs://b/x.py --data {store} --workdir run",
    "pretrain --config simclr:smoke --config.start_from=gs://b/x --data {store} --workdir run",
    EVALUATE + " --data {store} --encoder a=gs://b/x --workdir run",
    EVALUATE + " --data {store} --encoder a=gs://b/x.npz --workdir run",
    EVALUATE + " --data {store} --encoder a={run} --config.cache=gs://b/x --workdir run",
    "report gs://b/x --out report.html",
    "report {run} --out gs://b/x.html",
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Should a refusal be lost, TFDS must not be there to follow the address.
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_refuses_an_address_and_writes_nothing(command, cli, store, tmp_path):
    outcome = cli(
        command.format(store=store.path, scans=store.path.parent / "scans", run=FIXTURES / "run_v1")
    )
    assert outcome.code == 2 and re.search(REFUSAL, " ".join(outcome.err.split()))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("address", ["gs://b/x", Path("gs://b/x")])
def test_an_address_is_refused_even_where_a_folder_has_its_name(address):
    shutil.copytree(FIXTURES / "store_v1", address)
    with pytest.raises(InputError, match=REFUSAL):
        octjax.open_store(address)


@pytest.mark.parametrize("root", [None, "scans"])
def test_an_address_in_a_table_is_a_fault_of_its_row(root):
    table = pd.DataFrame({"path": ["gs://b/x.png"], "patient_id": ["a"]})
    with pytest.raises(InputError, match=f"row .*{REFUSAL}"):
        octjax.prepare(table, "store", root=root)


@pytest.mark.parametrize("address", ["s3://b/x", "abfss://b/x", "git+ssh://b/x", "GS://b"])
def test_every_scheme_is_refused(address):
    with refused("address"):
        local_path(address)


@pytest.mark.parametrize("path", ["C:/scans", "run:1/x", "2026-01-01T10:/x", "/mnt/gs:/b"])
def test_other_colons_are_part_of_a_path(path):
    assert local_path(path) == Path(path)


def test_a_prefix_before_an_absolute_path_is_no_address(tmp_path):
    with refused("missing-extra", "TFDS"):
        octjax.inspect(f"tfds:{tmp_path}")
    with pytest.raises(InputError, match="Leave out `simclr:`"):
        octjax.export(f"simclr:{FIXTURES / 'run_v1'}", "weights.safetensors")
