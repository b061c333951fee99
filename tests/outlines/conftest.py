"""Heidelberg volumes with surfaces, which the public sample of that format lacks."""

import datetime

import numpy as np
import pytest


@pytest.fixture
def write_vol():
    """Writes a raster of 6.2 mm square that starts at the bottom, and returns it as eyepy reads it."""
    reader = pytest.importorskip("eyepy.io.he.vol_reader", reason="needs the heidelberg extra")

    def write(path, tissue, surfaces, side="OD"):
        slices, height, width = tissue.shape
        drawn = np.full((slices, 17, width), np.finfo("f").max)
        for name, rows in surfaces.items():
            drawn[:, reader.SEG_MAPPING[name]] = rows
        bscans = [
            {"bscan_hdr_size": 256 + drawn[0].nbytes, "start_x": 0.1, "end_x": 6.3, "start_y": y, "end_y": y}
            | {"num_seg": 17, "quality": 30, "shift": 0, "iv_transformation": [0] * 6}
            | {"layer_segmentations": drawn[n], "data": np.where(tissue[n], 0.8, 1e-4).astype("f")}
            for n, y in enumerate(np.linspace(6.3, 0.1, slices))
        ]
        day = datetime.datetime(2021, 4, 3)
        header = {"size_x": width, "size_y": height, "n_bscans": slices, "scan_position": side}
        header |= {"scale_x": 6.2 / (width - 1), "scale_y": 0.004, "distance": 6.2 / (slices - 1)}
        header |= {"size_x_slo": 512, "size_y_slo": 512, "scale_x_slo": 0.0125, "scale_y_slo": 0.0125}
        header |= dict.fromkeys(("exam_time", "dob", "visit_date"), day) | {"scan_pattern": 3}
        header |= dict.fromkeys(("id", "reference_id", "patient_id", "visit_id", "prog_id"), "p1")
        header |= dict.fromkeys(("field_size_slo", "scan_focus", "pid", "vid", "grid_type", "grid_offset"), 0)
        header |= {"grid_type1": 0, "grid_offset1": 0, "localizer": np.zeros((512, 512), np.uint8)}
        path.write_bytes(reader.vol_format.build(header | {"bscans": bscans}))
        return reader.HeVolReader(path).volume

    return write
