import os
import shutil
import unicodedata

import keras
import numpy as np
import pytest
from PIL import Image

import qat_plugin as qat
from qat_plugin.data.decoding import decode
from qat_plugin.preprocessing import SCALINGS
from tests.images import NAMES, encoded, examples, load, pixels, write_folder, write_records, write_shards


def arrays(dataset):
    return [np.concatenate(part) for part in zip(*dataset.as_numpy_iterator(), strict=True)]


def contents(x, y):
    return sorted((image.astype("float32").tobytes(), int(label)) for image, label in zip(x, y, strict=True))


@pytest.fixture
def folder(tmp_path):
    write_folder(tmp_path / "train")
    write_folder(tmp_path / "val", 2, 50)
    return tmp_path


def in_npz(keys, change=lambda y: y):
    def write(folder):
        (x, y), (val_x, val_y) = examples(), examples(2, 50)
        np.savez(folder / "d.npz", **dict(zip(keys.split(), (x, change(y), val_x, change(val_y)), strict=True)))
        return folder / "d.npz"

    return write


def as_people_keep_it(folder):
    names = ("Blau é", "grün 2", "red")
    train = write_folder(folder / "my photos/Train", names=names)
    write_folder(folder / "my photos/Valid", 2, 50, names=[unicodedata.normalize("NFD", name) for name in names])
    (train / "red/12.png").rename(train / "red/Été (1).PNG")
    (train / "red/13.png").rename(train / "red/named wrongly.JPG")
    (train / "red/more").mkdir()
    (train / "red/14.png").rename(train / "red/more/14.png")
    for name, mode in (("15.png", "RGBA"), ("16.bmp", "RGB"), ("17.tif", "RGB")):
        old = (train / "red" / name).with_suffix(".png")
        image = Image.fromarray(decode(old, 3)).convert(mode)
        old.unlink()
        image.save(train / "red" / name)
    for stray in ("notes.txt", "red/Thumbs.db", "red/._12.png", "red/a.xml", ".ipynb_checkpoints/a.png", "__MACOSX/a"):
        (train / stray).parent.mkdir(exist_ok=True)
        (train / stray).write_bytes(b"\0\5")
    (train.parent / "README.md").touch()
    return train.parent


def shards_in_folders(folder):
    write_shards(folder, first=0)
    for file in list(folder.iterdir()):
        (folder / file.name.split("-")[0]).mkdir(exist_ok=True)
        file.rename(folder / file.name.split("-")[0] / f"{file.name[-10]}.tfrecord")
    return folder


def named(training, validation):
    def write(folder):
        write_folder(folder / training)
        write_folder(folder / validation, 2, 50)
        return folder

    return write


STORES = {
    "sets": named("training_set/training_set", "test_set/test_set"),
    "testing": named("Training", "Testing"),
    "val before test": lambda f: write_folder(named("train_images", "val")(f) / "test", 1, 90).parent,
    "npz, mixed names": in_npz("x_train labels_train x_test y_test"),
    "untidy folder": as_people_keep_it,
    "shards": write_shards,
    "shards in folders": shards_in_folders,
    "npz": in_npz("x_train y_train x_test y_test"),
    "npz, one-hot": in_npz("train_images train_labels val_images val_labels", lambda y: np.eye(3)[y]),
    "npz, a column": in_npz("X y X_val y_val", lambda y: y[:, None].astype("uint8")),
    "npz, names": in_npz("x y x_val y_val", lambda y: np.array(NAMES)[y]),
}


@pytest.mark.filterwarnings("error::qat_plugin.QATWarning")
@pytest.mark.parametrize("store", STORES)
def test_each_way_to_store_images_gives_the_same_examples(store, tmp_path):
    images = load(STORES[store](tmp_path), classes=3)
    assert contents(*arrays(images.train)) == contents(*arrays(images.calibration)) == contents(*examples())
    assert contents(*arrays(images.validation)) == contents(*examples(2, 50))
    assert (len(images.class_names), len(images.train)) == (3, 3)


def test_gray_palette_deep_and_rotated_files_give_their_picture(tmp_path):
    gray, colour = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5, pixels(0)[:6]
    turned = Image.Exif()
    turned[0x0112] = 6
    cases = [
        (Image.fromarray(gray), "png", {}, gray[..., None]),
        (Image.fromarray(gray).convert("LA"), "png", {}, gray[..., None]),
        (Image.fromarray(gray.astype(np.uint16) * 257), "png", {}, gray[..., None]),
        (Image.fromarray(colour).quantize(4), "png", {"transparency": b"\x80\x10"}, colour),
        (Image.fromarray(colour).convert("CMYK"), "jpg", {"quality": 100}, colour),
        (Image.fromarray(np.rot90(colour)), "png", {"exif": turned}, colour),
    ]
    for image, suffix, options, expected in cases:
        image.save(tmp_path / f"a.{suffix}", **options)
        found = decode(tmp_path / f"a.{suffix}", 3)
        np.testing.assert_allclose(found.astype(int), np.broadcast_to(expected, (6, 8, 3)), atol=2 * (suffix == "jpg"))
    np.testing.assert_array_equal(decode(encoded(np.stack([gray] * 3, -1)), 1)[..., 0], gray)


def test_sizes_and_class_order_are_those_of_keras(folder):
    theirs = keras.utils.image_dataset_from_directory(folder / "val", image_size=(5, 11), verbose=False)
    ours = load(folder, (5, 11, 3))
    assert ours.class_names == theirs.class_names
    assert contents(*arrays(ours.validation)) == contents(*arrays(theirs))
    x, y = examples(2, 50)
    assert contents(*arrays(load(folder, class_names=NAMES[::-1]).validation)) == contents(x, 2 - y)


@pytest.mark.parametrize("mode", ["tf", "torch", "caffe"])
def test_preprocessing_is_that_of_keras(mode):
    x = examples()[0].astype("float32")
    expected = keras.applications.imagenet_utils.preprocess_input(x.copy(), mode=mode)
    np.testing.assert_allclose(SCALINGS[mode](x), expected, atol=1e-5)


def test_crop_takes_the_middle_and_gray_arrays_fill_three_channels(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (4, 16, 24))
    np.savez(tmp_path / "d.npz", x=x, y=[0, 1, 0, 1])
    images = load(tmp_path / "d.npz", (14, 14, 3), resize="crop", validation_data=tmp_path / "d.npz")
    assert contents(*arrays(images.validation)) == contents(np.stack([x[:, 1:15, 5:19]] * 3, -1), [0, 1, 0, 1])


def test_training_passes_differ_and_follow_from_the_seed(folder):
    def passes(**options):
        train = load(folder, **options).train
        return np.stack([arrays(train)[0] for _ in range(2)])

    first = passes(augment="crop")
    assert not np.array_equal(first[0], first[1])
    np.testing.assert_array_equal(first, passes(augment="crop"))
    assert not np.array_equal(first, passes(augment="crop", seed=1))
    flipped = passes(augment="flip")
    assert 0.2 < np.mean(flipped[:, :, 0, 0, 0] > flipped[:, :, 0, -1, 0]) < 0.8


def test_a_held_out_split_is_balanced_apart_from_training_and_the_same_under_any_seed(tmp_path):
    write_folder(tmp_path, 10, names=("bus", "test tube", "train"))
    images, other = (load(tmp_path, validation_split=0.2, seed=seed) for seed in (0, 1))
    held = arrays(images.validation)
    assert np.bincount(held[1]).tolist() == [2, 2, 2]
    assert sorted(contents(*held) + contents(*arrays(images.calibration))) == contents(*examples(10))
    assert contents(*held) == contents(*arrays(other.validation))


def test_some_of_a_models_classes_need_the_first_label(tmp_path):
    with pytest.raises(qat.QATError, match=r"from 1 to 3, but the model tells 1000 .*first_label"):
        load(write_shards(tmp_path), classes=1000)
    assert contents(*arrays(load(tmp_path, classes=1000, first_label=1).validation)) == contents(*examples(2, 50))


def test_missing_shards_are_refused_unless_a_part_is_asked_for(tmp_path):
    (write_shards(tmp_path) / "train-00001-of-00002").unlink()
    with pytest.raises(qat.QATError, match="Only 1 of 2 shards of 'train'"):
        load(tmp_path)
    (tmp_path / "part").mkdir()
    write_records(tmp_path / "part/train-00000-of-00009", map(encoded, examples()[0]), examples()[1])
    assert len(load(tmp_path / "part/train-00000-of-00009").class_names) == 3
    (tmp_path / "part/train-00000-of-00009").rename(tmp_path / "part/train-0.tfrecord")
    assert len(load(tmp_path / "part").class_names) == 3


def test_one_output_means_two_classes_and_a_run_among_them_is_none(tmp_path):
    write_folder(tmp_path, names=("a", os.fsdecode(b"gr\xe9n")))
    (tmp_path / "qat-run").mkdir()
    for name in "metrics.json", "settings.json":
        (tmp_path / "qat-run" / name).touch()
    assert load(tmp_path, classes=1).class_names == ["a", "gr\\xe9n"]


def truncate(path, content):
    path.write_bytes(content[: len(content) * 3 // 4])


NOISE = encoded(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8), "JPEG")


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda f: truncate(f / "train/red/cut é.jpg", NOISE), {}, r"red/cut é.jpg \(image file is truncated"),
        (lambda f: (f / "val/red/empty.png").touch(), {}, "red/empty.png"),
        (lambda f: (f / "val/red/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic"), {}, "phone.HEIC"),
        (lambda f: (f / "val/red/gone.png").symlink_to("nowhere"), {}, "gone.png"),
        (lambda f: (f / "val/red").rename(f / "val/Red"), {}, "training data has 'red', and only the val.* 'Red'"),
        (lambda f: shutil.rmtree(f / "val/red"), {}, "only the training data has 'red'"),
        (lambda f: Image.new("F", (8, 8), 0.5).save(f / "val/red/a.tif"), {}, r"a.tif \(32-bit"),
        (lambda f: (f / "train").rename(f / "learn"), {}, "none for training"),
        (lambda f: (f / "train/red").rename(f / "red"), {}, "looks like a split, but beside it are red"),
        (lambda f: (f / "train/new").mkdir(), {}, "no image in .*new"),
        (lambda f: None, {"classes": 4}, "tells 4 classes apart, .* has 3: blue, green, red"),
        (lambda f: None, {"class_names": ["blue", "red", "gren"]}, "differs in green, gren"),
        (lambda f: None, {"preprocessing": "imagenet"}, "Choose from raw"),
        (lambda f: None, {"shape": (None, None, 3)}, "every size"),
        (lambda f: None, {"shape": (3, 8, 8)}, "1, 3 or 4 channels"),
        (lambda f: None, {"shape": (8, 8, 1), "preprocessing": "torch"}, "has 1 channel"),
        (lambda f: shutil.rmtree(f), {}, "There is no"),
    ],
)
def test_a_fault_in_a_folder_is_named(spoil, options, message, folder):
    spoil(folder)
    with pytest.raises(qat.QATError, match=message):
        load(folder, **options)


def test_folders_without_classes_or_with_an_unclear_order_are_refused(tmp_path):
    write_folder(tmp_path, names=("1", "2", "10"))
    with pytest.raises(qat.QATError, match="no class folders"):
        load(tmp_path / "1")
    with pytest.raises(qat.QATError, match="as text: 1, 10, 2"):
        load(tmp_path, classes=3)
    assert load(tmp_path).class_names == ["1", "10", "2"]
    with pytest.raises(qat.QATError, match="the one class 'photos'"):
        load(write_folder(tmp_path / "outer", names=["photos"]))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda p: write_records(p, [NOISE, NOISE[:900]] * 2, [0, 0, 1, 1]), r"n[13].JPEG at byte .*a.tfrecord"),
        (lambda p: write_records(p, [NOISE], [0], key="image"), "Each needs 'image/encoded'"),
        (lambda p: write_records(p, [NOISE], [0], "GZIP"), "compressed"),
        (lambda p: (write_records(p, [NOISE] * 2, [0, 1]), truncate(p, p.read_bytes())), "cut short"),
        (lambda p: p.touch(), "holds no examples"),
    ],
)
def test_a_fault_in_records_is_named(write, message, tmp_path):
    write(tmp_path / "a.tfrecord")
    with pytest.raises(qat.QATError, match=message):
        load(tmp_path)


X, Y = examples()


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"x": X / 255, "y": Y}, r'holds 0.039.* is "raw"'),
        ({"x": X}, "has the arrays"),
        ({"x": X, "y": Y[1:]}, "one label to each"),
        ({"x": X * np.nan, "y": Y}, "NaN"),
        ({"x": X, "y": Y / 2}, "not classes"),
        ({"x": X.transpose(0, 3, 1, 2), "y": Y}, r"shape \(3, 8, 8\)"),
        ({"x": X, "y": Y % 2, "x_val": X, "y_val": Y}, "only the validation data has '2'"),
        ({"x": X, "y": Y.astype(object)}, r"Cannot read 'y' .*astype\(str\)"),
        ({"x": X, "y": np.where(Y, Y, np.inf)}, "not classes"),
        ({"x": X, "y": np.array([b"gr\xfcn", b"rot"] * 9)}, r"gr\\xfcn.* is not UTF-8.*latin-1"),
        ({"x": X, "y": Y, "x_val": X, "y_val": Y.astype(str)}, "are numbers, but .* are names"),
        ({"x": X, "y": Y.astype(str), "x_val": X, "y_val": Y}, "are names, but .* are numbers"),
        ({"x": X.reshape(-1, 64, 3), "y": Y}, r"shape \(64, 3\)"),
    ],
)
def test_a_fault_in_arrays_is_named(stored, message, tmp_path):
    np.savez(tmp_path / "d.npz", **stored)
    with pytest.raises(qat.QATError, match=message):
        load(tmp_path / "d.npz", preprocessing="tf")


def test_the_embedded_sample_is_balanced():
    train, test = qat.data.load_sample()
    assert (train[0].shape, train[0].max()) == ((5000, 28, 28, 1), 1)
    assert np.bincount(test[1]).tolist() == [100] * 10
