from types import SimpleNamespace

import jax
import pytest

from octjax.runtime.accelerators import gpu_has_bfloat16, gpu_has_cudnn_attention


@pytest.mark.parametrize(
    ("capabilities", "bfloat16", "cudnn"),
    [
        pytest.param(["7.0"], False, False, id="V100"),
        pytest.param(["7.5"], False, False, id="T4"),
        pytest.param(["8.0", "9.0"], True, True, id="A100 and H100"),
        pytest.param(["12.0"], True, True, id="RTX 5090"),
        pytest.param(["8.0", "7.5"], False, False, id="A100 and T4"),
        pytest.param(["gfx906"], False, False, id="MI50"),
        pytest.param(["gfx1030"], False, False, id="RX 6800"),
        pytest.param(["gfx90a", "gfx942", "gfx1100"], True, False, id="MI250, MI300 and RX 7900"),
    ],
)
def test_the_oldest_card_decides_what_a_run_can_use(monkeypatch, capabilities, bfloat16, cudnn):
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(compute_capability=c) for c in capabilities])
    assert (gpu_has_bfloat16(), gpu_has_cudnn_attention()) == (bfloat16, cudnn)


def test_a_cpu_is_no_gpu():
    assert not gpu_has_bfloat16() and not gpu_has_cudnn_attention()
