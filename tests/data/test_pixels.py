"""Images that come out flat, and images that are too large."""

import gzip
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import qat_plugin as qat
from tests.images import encoded, examples, load, write_folder, write_records, write_shards

pytestmark = pytest.mark.filterwarnings("error::qat_plugin.QATWarning")
NOISE = np.random.default_rng(0).integers(0, 256, (8, 8), dtype=np.uint8)


def ink(colour):
    return np.dstack([np.full((8, 8, 3), colour, np.uint8), NOISE])


def filled_with(image, root, **options):
    for index in range(6):
        (root / "ab"[index % 2]).mkdir(exist_ok=True)
        image.save(root / "ab"[index % 2] / f"{index}.png", **options)
    return root


def palette_ink():
    image = Image.fromarray(NOISE // 128).convert("P")
    image.putpalette([0, 0, 0, 1, 1, 1])
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(ink(0)),
        Image.fromarray(ink((255, 0, 90))),
        Image.fromarray(ink(255)).convert("LA"),
        palette_ink(),
    ],
)
def test_ink_on_a_transparent_ground_needs_an_input_with_alpha(image, tmp_path):
    filled_with(image, tmp_path)
    for channels in 1, 3:
        with pytest.raises(qat.QATError, match=r"4 of 4 images have their picture in the alpha channel.*\.png"):
            load(tmp_path, (8, 8, channels))
    assert next(iter(load(tmp_path, (8, 8, 4)).train))[0].numpy()[..., 3].std() > 50
    flattened = Image.alpha_composite(Image.new("RGBA", image.size, "gray"), image.convert("RGBA"))
    assert next(iter(load(filled_with(flattened, tmp_path)).train))[0].numpy()[..., 0].std() > 20


def test_ink_is_found_in_records_in_arrays_and_among_photos(tmp_path):
    write_records(tmp_path / "a.tfrecord", [encoded(ink(0))] * 4, [0, 1] * 2)
    np.savez(tmp_path / "a.npz", x=[ink(0)] * 4, y=[0, 1] * 2)
    for name in "a.tfrecord", "a.npz":
        with pytest.raises(qat.QATError, match="in the alpha channel"):
            load(tmp_path / name)
    Image.fromarray(ink(0)).save(write_folder(tmp_path / "photos") / "red/logo.png")
    with pytest.raises(qat.QATError, match=r"1 of \d+ images .*logo.png"):
        load(tmp_path / "photos")


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (NOISE.astype(np.uint16) * 16, "under a quarter of their 16 bits"),
        (NOISE.astype(np.uint16) // 4, "under a quarter of their 16 bits"),
        (NOISE.astype(np.uint16) * 8 + 30_000, "under a quarter of their 16 bits"),
        (NOISE // 128, "nearly black"),
        (np.dstack([NOISE // 16] * 3), "nearly black"),
    ],
)
def test_images_that_use_little_of_their_range_are_named(pixels, message, tmp_path):
    with pytest.warns(qat.QATWarning, match=message):
        load(filled_with(Image.fromarray(pixels), tmp_path))


@pytest.mark.parametrize(
    "pixels", [NOISE.astype(np.uint16) * 257, np.dstack([NOISE] * 3 + [NOISE.T]), np.zeros_like(NOISE), NOISE // 4]
)
def test_full_plain_and_cut_out_images_and_one_dark_photo_raise_no_alarm(pixels, tmp_path):
    Image.fromarray(NOISE // 64).save(filled_with(Image.fromarray(pixels), tmp_path) / "a/night.png")
    assert load(tmp_path, validation_data=tmp_path).class_names == ["a", "b"]


def test_arrays_that_are_already_scaled_are_not_scaled_again(tmp_path):
    x, y = examples()
    np.savez(tmp_path / "d.npz", x=x / x.max() * 1.02, y=y)
    with pytest.raises(qat.QATError, match=r"to 1\.02\. Scale them"):
        load(tmp_path / "d.npz", preprocessing="unit")
    assert len(load(tmp_path / "d.npz").class_names) == 3
    np.savez(tmp_path / "d.npz", x=np.concatenate([x[:1], x[1:] / 200]), y=y)
    with pytest.warns(qat.QATWarning, match="mostly stay within 0 to 1\\."):
        load(tmp_path / "d.npz", preprocessing="unit")


@pytest.mark.parametrize("side", [13_300, 60_000])
def test_an_image_past_the_limit_is_refused_by_its_header(side, tmp_path):
    file = encoded(NOISE)
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    (write_folder(tmp_path) / "red/map.png").write_bytes(
        file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]
    )
    with pytest.raises(qat.QATError, match=r"map\.png is past the limit of 175 megapixels"):
        load(tmp_path)


def test_an_input_past_the_limit_is_refused_before_the_data_is_opened():
    with pytest.raises(qat.QATError, match="past the limit of 8,192 by 8,192"):
        load("absent", (22_400, 22_400, 3))


@pytest.mark.slow
@pytest.mark.once
def test_a_photo_of_108_megapixels_is_read(tmp_path):
    Image.new("RGB", (12_000, 9_000), (0, 0, 254)).save(write_folder(tmp_path, 2) / "red/phone.jpg")
    images = load(tmp_path)
    means = [x.numpy().mean(axis=(1, 2)) for part in (images.calibration, images.validation) for x, _ in part]
    assert [0, 0, 254] in np.concatenate(means).tolist()


@pytest.mark.parametrize("suffix", [".gz", ".tfrecord.gz", ""])
def test_one_gzipped_shard_is_named_and_its_remedy_works(suffix, tmp_path):
    shard = write_shards(tmp_path) / "train-00001-of-00002"
    content, packed = shard.read_bytes(), shard.with_name(shard.name + suffix)
    shard.unlink()
    packed.write_bytes(gzip.compress(content))
    with pytest.raises(qat.QATError, match=f"{packed.name} is compressed.*gunzip"):
        load(tmp_path)
    packed.with_suffix("").write_bytes(content)
    assert len(load(tmp_path).train) == 3
