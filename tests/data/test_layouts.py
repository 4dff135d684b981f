"""Folders that could be read in two ways, or only in part."""

import os

import numpy as np
import pytest

import qat_plugin as qat
from tests.images import NAMES, encoded, examples, load, write_folder, write_records, write_shards

pytestmark = pytest.mark.filterwarnings("error::qat_plugin.QATWarning")
X, Y = examples()


def write_each(root, outer, inner=NAMES):
    for name in outer:
        write_folder(root / name, 2, names=inner)
    return root


def count(images):
    return sum(len(y) for part in (images.calibration, images.validation) for _, y in part)


@pytest.mark.parametrize("splits", [("TrainSet", "TestSet"), ("trainingdata", "VALSET"), ("train", "val", "test")])
def test_splits_are_known_by_their_names(splits, tmp_path):
    images = load(write_each(tmp_path, splits))
    assert (images.class_names, count(images)) == (list(NAMES), 12)


@pytest.mark.parametrize("outer", [("check", "learn"), ("PetsTest", "PetsTrain")])
def test_classes_that_each_hold_the_same_folders_are_asked_about(outer, tmp_path):
    write_each(tmp_path, outer)
    with pytest.raises(qat.QATError, match=r"but each has the folders blue, green, red\. If those are the classes"):
        load(tmp_path)
    assert load(tmp_path / outer[1], validation_data=tmp_path / outer[0]).class_names == list(NAMES)
    for answer in {"class_names": outer}, {"classes": 2}:
        assert load(tmp_path, **answer).class_names == list(outer)


def test_splits_inside_the_classes_are_asked_about(tmp_path):
    with pytest.raises(qat.QATError, match="If those are splits"):
        load(write_each(tmp_path, NAMES, ("train", "test")), classes=3)


@pytest.mark.parametrize("classes", [("bus", "car", "train"), ("invalid", "valid"), ("bullet_train", "goods_train")])
def test_class_names_settle_that_a_folder_is_no_split(classes, tmp_path):
    write_each(tmp_path, classes, ("day", "night"))
    with pytest.raises(qat.QATError, match="list them all in class_names"):
        load(tmp_path)
    images = load(tmp_path, class_names=classes)
    assert (images.class_names, count(images)) == (list(classes), 4 * len(classes))


@pytest.mark.parametrize(
    ("folders", "unread"),
    [
        (("train", "eval"), "eval"),
        (("train", "train_extra", "val"), "train_extra"),
        (("train", "val", "valid"), "valid"),
        (("train", "test", "test_2"), "test_2"),
    ],
)
def test_a_folder_that_goes_unread_is_named(folders, unread, tmp_path):
    write_each(tmp_path, folders)
    with pytest.raises(qat.QATError, match=f"read without {unread}\\. "):
        load(tmp_path)
    assert count(load(tmp_path, validation_data=tmp_path / unread)) == 12


def test_records_images_and_arrays_that_go_unread_are_named(tmp_path):
    write_records(write_shards(tmp_path / "a") / "extra.tfrecord", [encoded(X[0])], [1])
    write_folder(tmp_path / "b", names=["more"])
    write_records(tmp_path / "b/all.tfrecord", map(encoded, X), Y)
    (write_folder(tmp_path / "c") / "loose.png").write_bytes(encoded(X[0]))
    np.savez(tmp_path / "d.npz", x=X, y=Y, x_val=X)
    for name, unread in ("a", "extra.tfrecord"), ("b", "more"), ("c", "loose.png"), ("d.npz", "x_val"):
        with pytest.raises(qat.QATError, match=f"read without {unread}\\. "):
            load(tmp_path / name)


def test_what_holds_no_examples_is_passed_over_and_live_links_are_followed(tmp_path):
    root = write_each(tmp_path / "data", ("train", "val"))
    (root / "notes").mkdir()
    (root / "notes/a.txt").touch()
    (root / "notes/up").symlink_to("..")
    (root / "train/red").rename(tmp_path / "elsewhere")
    (root / "train/red").symlink_to(tmp_path / "elsewhere")
    assert count(load(root)) == 12


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("train/red/all", ".."),
        ("train/red/here", "."),
        ("train/red/top", "../../.."),
        ("train/again", "."),
        ("train/red/also", "../blue"),
        ("train/blue/also", "../red"),
        ("train/red/self", "self"),
        ("train/red/more", "nowhere"),
        ("train/pink", "nowhere"),
        ("val", "nowhere"),
        ("train-00000-of-00001", "nowhere"),
    ],
)
def test_a_dead_or_looping_link_is_named(link, target, tmp_path):
    (write_each(tmp_path, ["train"]) / link).symlink_to(target)
    with pytest.raises(qat.QATError, match=f"{link} is a link to|Remove the link .*{link}\\.$"):
        load(tmp_path)


def test_a_dead_link_to_another_type_of_file_only_warns(tmp_path):
    (write_folder(tmp_path) / "red/boxes.csv").symlink_to("nowhere")
    with pytest.warns(qat.QATWarning, match="boxes.csv is a link"):
        assert count(load(tmp_path)) == 18


def test_latin_1_folders_keep_the_order_that_keras_gives_them(tmp_path):
    names = ["hiver", os.fsdecode(b"\xe9t\xe9")]
    write_folder(tmp_path, names=names)
    assert sorted(os.listdir(tmp_path)) == names
    assert load(tmp_path).class_names == load(tmp_path, class_names=names).class_names == ["hiver", "\\xe9t\\xe9"]


def test_labels_of_mixed_types_are_named(tmp_path):
    np.savez(tmp_path / "d.npz", x=X, y=[0, 1, 1.0, "cat", "cat ", np.nan] * 3)
    with pytest.raises(qat.QATError, match=r"labels '1', '1\.0', 'cat', 'cat ', 'nan' in"):
        load(tmp_path / "d.npz")
    np.savez(tmp_path / "d.npz", x=X, y=[1, "None", "A"] * 6)
    assert load(tmp_path / "d.npz", class_names=[1, "None", "A"]).class_names == ["1", "None", "A"]
