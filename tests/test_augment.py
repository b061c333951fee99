from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.ndimage import affine_transform
from scipy.stats import ks_2samp

import octjax
from octjax.augment import Draw, Preprocessing, Views, bin_pixels, crop_by_products, crop_by_sums
from octjax.runtime.compiler import each_example

HOLLAND, EMRE = (Views(**octjax.load_config(name).views) for name in ("simclr", "tc"))
rng = np.random.default_rng(0)


def draw(**changes):
    still = Draw(0.0, np.zeros(2), None, False, 1.0, 1.0, False, 0.0, False)
    return jax.tree.map(np.asarray, still._replace(**changes))


def many_draws(views, shape):
    keys = jax.random.split(jax.random.key(0), 4_000)
    return jax.device_get(jax.jit(jax.vmap(lambda key: views.draw(key, shape)))(keys))


@pytest.fixture(scope="module")
def vision():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed (the `peers` extra)")
    return torch, pytest.importorskip("torchvision.transforms.v2")


@pytest.mark.parametrize("channels", [1, 3])
def test_hollands_views_are_torchvisions(vision, channels):
    torch, v2 = vision
    f, apply = v2.functional, jax.jit(HOLLAND.apply)
    image = rng.random((208, 256, channels), np.float32)
    for degrees, box, flip, contrast_first in [
        (6.5, (10, 30, 120, 150), True, True),
        (-8.0, (0, 0, 188, 236), False, False),
    ]:
        x = torch.tensor(image).permute(2, 0, 1)
        steps = [lambda x: f.adjust_brightness(x, 1.3), lambda x: f.adjust_contrast(x, 1.2)]
        for step in reversed(steps) if contrast_first else steps:
            x = step(x)
        x = f.center_crop(f.rotate(x, degrees, v2.InterpolationMode.BILINEAR), [188, 236])
        x = f.resized_crop(x, *box, [192, 192], antialias=True)
        x = f.horizontal_flip(x) if flip else x

        choices = draw(degrees=degrees, box=np.array(box), flip=flip, contrast_first=contrast_first)
        ours = apply(choices._replace(brightness=1.3, contrast=1.2), image)
        np.testing.assert_allclose(ours, x.permute(1, 2, 0), atol=1e-4)


def test_emres_views_are_torchvisions(vision):
    torch, v2 = vision
    f, image = v2.functional, rng.random((300, 340, 1), np.float32)
    x = torch.tensor(image).permute(2, 0, 1)
    # torchvision's `affine` turns clockwise, unlike its `rotate`.
    x = f.affine(x, -4.0, [9, -12], 1.0, [0.0, 0.0], v2.InterpolationMode.BILINEAR)
    x = f.horizontal_flip(f.resized_crop(x, 20, 5, 200, 290, [224, 224], antialias=True))
    x = f.gaussian_blur(f.adjust_contrast(f.adjust_brightness(x, 0.7), 1.4), [21, 21], [1.8, 1.8])
    # The threshold is a jump, so a pixel that rounds to either side of it proves nothing.
    clear = (abs(x - 0.5) > 1e-4).permute(1, 2, 0).numpy()
    expected = f.normalize(f.solarize(x, 0.5), [0.202], [0.113]).permute(1, 2, 0).numpy()

    choices = draw(degrees=4.0, shift=np.array([-12.0, 9]), box=np.array([20, 5, 200, 290]), flip=True)
    choices = choices._replace(brightness=0.7, contrast=1.4, blur_sigma=1.8, solarise=True)
    assert (x > 0.5).any() and clear.mean() > 0.999
    np.testing.assert_allclose(jax.jit(EMRE.apply)(choices, image)[clear], expected[clear], atol=1e-4 / 0.113)


@pytest.mark.parametrize("shape", [(208, 256), (20, 400)], ids=["usual", "too wide to fit"])
def test_crop_boxes_are_distributed_as_torchvisions(vision, shape):
    torch, v2 = vision
    torch.manual_seed(0)
    image, area, aspect = torch.zeros(1, *shape), EMRE.area, EMRE.aspect
    theirs = np.array([v2.RandomResizedCrop.get_params(image, area, aspect) for _ in range(4_000)])
    ours = many_draws(EMRE, shape).box
    assert all(ks_2samp(ours[:, side], theirs[:, side]).pvalue > 0.001 for side in range(4))


def test_choices_have_the_papers_rates_and_ranges():
    draws = many_draws(EMRE, (200, 400))
    rates = [draws.flip, draws.brightness != 1, draws.blur_sigma > 0, draws.solarise]
    np.testing.assert_allclose([rate.mean() for rate in rates], [0.5, 0.8, 0.8, 0.2], atol=0.025)
    for values, low, high in [
        (draws.degrees, -5, 5),
        (draws.shift[:, 0], -10, 10),
        (draws.shift[:, 1], -20, 20),
        (draws.brightness, 0.6, 1.4),
        (draws.contrast, 0.6, 1.4),
        (draws.blur_sigma[draws.blur_sigma > 0], 0.1, 2),
    ]:
        np.testing.assert_allclose([values.min(), values.max()], [low, high], atol=0.02)


@pytest.mark.parametrize("bin_to", [None, (100, 100)])
def test_a_large_downscale_does_not_alias(bin_to):
    # Sampled without filtering, stripes this fine come out as broad black and white bands.
    stripes = np.broadcast_to(np.uint8(255) * (np.arange(500)[None, :, None] % 4 < 2), (500, 500, 1))
    view = jax.jit(Views((31, 31), bin_to, area=(0.8, 1.0)))(jax.random.key(0), stripes)
    np.testing.assert_allclose(view[:, 1:-1], 0.5, atol=0.02)
    np.testing.assert_allclose(jax.jit(Preprocessing((31, 31)))(stripes)[:, 1:-1], 0.5, atol=0.02)


@pytest.mark.parametrize("size", [(7, 5), (20, 24), (31, 47), (64, 64)])
def test_the_accelerators_crop_is_the_cpus(size):
    images = rng.random((200, 31, 47, 3), np.float32)
    draws = many_draws(replace(EMRE, area=(0.01, 1.2), aspect=(0.3, 3.0)), (31, 47))
    cpu, accelerator = (
        jax.jit(jax.vmap(partial(crop, size=size)))(images, draws.box[:200], draws.flip[:200])
        for crop in (crop_by_sums, crop_by_products)
    )
    np.testing.assert_allclose(cpu, accelerator, atol=1e-5)


def test_binning_averages_blocks_and_leaves_small_scans_alone():
    image = np.arange(20.0).reshape(4, 5, 1)
    np.testing.assert_array_equal(bin_pixels(image, (2, 2))[..., 0], [[3, 5], [13, 15]])
    assert bin_pixels(image, (3, 2)) is image


def test_a_mask_moves_with_its_image():
    views = replace(EMRE, size=(24, 24), jitter_probability=0, blur_probability=0, solarise_probability=0)
    mask = np.float32(rng.random((30, 40, 1)) > 0.5)

    @jax.jit
    def both(key):
        choices = views.draw(key, mask.shape)
        return views.apply(choices, 0.5 * mask), views.move(choices, mask)

    image, moved = both(jax.random.key(1))
    np.testing.assert_allclose(image * views.std + views.mean, 0.5 * moved, atol=1e-6)


def test_a_warp_is_scipys_affine_transform():
    views = Views(
        (20, 30), area=(4.0, 4.0), aspect=(1e-3, 1e3), zoom=0.1, shear=0.1, vertical_flip_probability=0.5
    )
    warps, image = many_draws(views, (20, 30)).warp, rng.random((20, 30, 1), np.float32)
    np.testing.assert_allclose(abs(warps).min(axis=0), 0.9 * np.eye(2), atol=0.01)
    np.testing.assert_allclose(abs(warps).max(axis=0), 0.1 + np.eye(2), atol=0.01)
    assert (warps[:, 0, 0] < 0).mean() == pytest.approx(0.5, abs=0.03)

    warp, middle = warps[np.argmin(warps[:, 0, 0])], np.array([9.5, 14.5])
    back = np.linalg.inv(warp)
    expected = affine_transform(image[..., 0], back, middle - back @ middle, order=1, mode="grid-constant")
    found = views.move(draw(box=np.array([0, 0, 20, 30]), warp=warp), image)
    np.testing.assert_allclose(found[..., 0], expected, atol=1e-4)


def test_a_bend_moves_each_column_along_a_parabola():
    line = np.zeros((41, 21, 1), np.float32)
    line[20] = 1
    bent = Views((41, 21)).move(draw(box=np.array([0.0, 0, 41, 21]), bend=6.0), line)[..., 0]
    rows = np.arange(41) @ np.asarray(bent)
    np.testing.assert_allclose(rows, 20 + 6 * (2 * np.linspace(-1, 1, 21) ** 2 - 1), atol=1e-3)


def test_gamma_and_noise_have_their_ranges_and_change_no_other_draw():
    views = replace(HOLLAND, bend=0.1, gamma=0.4, noise=0.05)
    plain, drawn = many_draws(HOLLAND, (200, 256)), many_draws(views, (200, 256))
    np.testing.assert_array_equal(plain.box, drawn.box)
    ranges = [(x.min(), x.max()) for x in (drawn.bend, np.log(drawn.gamma), drawn.noise[0])]
    np.testing.assert_allclose(ranges, [(-20, 20), (-0.4, 0.4), (0, 0.05)], rtol=0.01, atol=1e-4)
    changed = draw(box=np.array([0.0, 0, 64, 64]), gamma=2.0)._replace(noise=(0.05, jax.random.key(0)))
    image = Views((64, 64)).apply(changed, np.full((64, 64, 1), 0.5, np.float32))
    assert (image.mean(), image.std()) == pytest.approx((0.25, 0.05), abs=0.003)


@pytest.mark.parametrize(("side", "loops"), [(8, 1), (128, 2)])
def test_each_example_is_vmap_in_two_loops_unless_the_scans_are_tiny(side, loops):
    scans = np.random.default_rng(0).normal(size=(5, side, side)).astype(np.float32)
    lowered = jax.jit(lambda scans: each_example(jnp.flip, scans)).lower(scans)
    np.testing.assert_array_equal(lowered.compile()(scans), scans[:, ::-1, ::-1])
    assert lowered.as_text().count("stablehlo.while") == loops
