import re

import numpy as np
import pytest
from PIL import Image, ImageOps

import qat_plugin as qat
from qat_plugin.data import checking, records
from qat_plugin.data.decoding import decode
from tests.images import encoded, load, pixels, write_folder, write_records

pytestmark = pytest.mark.once


@pytest.fixture
def counted(monkeypatch):
    def count(module, name):
        calls, own = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: (calls.append(args[0]), own(*args))[1])
        return calls

    return count


def test_only_new_and_changed_images_are_decoded_again(tmp_path, counted, cache_folder):
    photos, decoded = write_folder(tmp_path / "photos", each=40), counted(checking, "judged")
    load(photos)
    assert len(decoded) == 120
    decoded.clear()
    (photos / "red/80.png").write_bytes(b"no image")
    with pytest.raises(qat.QATError, match=r"80\.png"):
        load(photos)
    (photos / "red/80.png").write_bytes(encoded(pixels(2)))
    load(photos)
    assert decoded == [str(photos / "red/80.png")] * 2

    (file,) = cache_folder.iterdir()
    file.write_bytes(file.read_bytes()[:-30])
    load(photos)
    assert len(decoded) == 122


def test_dark_images_are_warned_of_at_each_start(tmp_path):
    for index in range(120):
        (folder := tmp_path / "photos" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(0) // 16).save(folder / f"{index}.png")
    for _ in range(2):
        with pytest.warns(qat.QATWarning, match="come out nearly black") as caught:
            load(tmp_path / "photos")
        assert sorted(str(each.message).partition(" images")[0] for each in caught) == ["108 of 108", "12 of 12"]
        assert any(re.match("108 of 108 .* nearly black: .* and 100 more", str(each.message)) for each in caught)


def test_records_are_read_for_their_labels_once_until_they_change(tmp_path, counted):
    file, read = tmp_path / "train.tfrecord", counted(records, "_records_in")
    write_records(file, [encoded(pixels(0))] * 120, [0, 1] * 60)
    assert [load(file).class_names for _ in range(2)] == [["0", "1"]] * 2
    write_records(file, [encoded(pixels(0))] * 123, [0, 1, 2] * 41)
    assert (load(file).class_names, len(read)) == (["0", "1", "2"], 2)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}, {"turned": 6}])
def test_a_photo_has_the_pixels_that_pillow_gives(options, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = options.pop("turned", 1)
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)).resize((1201, 903))
    photo.save(tmp_path / "photo.jpg", exif=exif, **options)
    with Image.open(tmp_path / "photo.jpg") as saved:
        np.testing.assert_array_equal(decode(tmp_path / "photo.jpg", 3), ImageOps.exif_transpose(saved))
