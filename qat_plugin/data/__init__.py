"""Labelled images to calibrate and fine-tune on: your own, or a sample that needs no download."""

from qat_plugin.data.images import load_images
from qat_plugin.data.sample import load_sample

__all__ = ["load_images", "load_sample"]
