"""Loads labelled images: CIFAR-10, Fashion-MNIST, .npz files, image directories and CLEAR."""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision import datasets

_DOWNLOADS = {"cifar10": datasets.CIFAR10, "fashion-mnist": datasets.FashionMNIST}
_TEST_EVERY = 4


@dataclass(frozen=True)
class Images:
    """uint8 `pixels` of shape (N, 3, H, W), `labels` counted from 0, and `times` where the data has any."""

    pixels: Tensor
    labels: Tensor
    times: Tensor | None = None

    def __getitem__(self, rows: Tensor) -> "Images":
        return Images(self.pixels[rows], self.labels[rows], None if self.times is None else self.times[rows])


def load_images(source: str | Path, *, download_to: Path, resolution: int = 96) -> tuple[Images, Images]:
    """Training and test images. Where the source has no test part, every fourth image of a class is one.

    Args:
        source: One of

            - "cifar10" or "fashion-mnist", which torchvision downloads;
            - an .npz file with `images` and `labels`, or a directory of them, where names with "test"
              are the test part;
            - a directory with a subdirectory of images per class, or `train` and `test` like that;
            - CLEAR's layout, `labeled_images/<time>/<class>/`, also inside `test` and `train` or
              `train_image_only`.
        download_to: The directory for downloads.
        resolution: Image files are cropped to a square and resized to this many pixels a side.
    """
    if isinstance(source, str) and source.lower() in _DOWNLOADS:
        parts = [_download_dataset(source.lower(), download_to, train) for train in (True, False)]
    else:
        parts = _read_path(Path(source), resolution)

    classes = np.unique(parts[0][1])
    if len(classes) < 2:
        raise ValueError(f"{source} needs at least two classes")
    loaded = []
    for pixels, labels, times in parts:
        if not np.array_equal(np.unique(labels), classes):
            unmatched_class = np.setxor1d(labels, classes)[0]
            raise ValueError(
                f"{source}: class '{unmatched_class}' is not in both the training and the test images"
            )
        codes = torch.from_numpy(np.searchsorted(classes, labels))
        loaded.append(
            Images(_to_channels_first(pixels), codes, None if times is None else torch.tensor(times))
        )
    return (loaded[0], loaded[1]) if len(loaded) == 2 else _split_train_test(loaded[0], source)


_Part = tuple[np.ndarray, np.ndarray, list[int] | None]


def _download_dataset(name: str, directory: Path, train: bool) -> _Part:
    try:
        data = _DOWNLOADS[name](str(directory), train=train, download=True)
    except (OSError, RuntimeError) as error:
        raise OSError(f"cannot download {name}; give the path of a copy instead ({error!r})") from error
    return np.asarray(data.data), np.asarray(data.targets), None


def _read_path(path: Path, resolution: int) -> list[_Part]:
    if path.is_file():
        return [_read_archives([path])]
    if not path.is_dir():
        raise FileNotFoundError(f"{path} is not a file, a directory or one of {', '.join(_DOWNLOADS)}")
    if archives := sorted(path.glob("*.npz")):
        test = [file for file in archives if "test" in file.name.lower()]
        train = [file for file in archives if file not in test]
        if not train:
            raise ValueError(f"{path} has .npz files of test images only")
        return [_read_archives(files) for files in (train, test) if files]
    return [_read_image_directory(directory, resolution) for directory in _find_split_directories(path)]


def _find_split_directories(path: Path) -> list[Path]:
    """The directories of training and of test images, or the one directory that is to be split."""
    directories = sorted(path.glob("[!._]*/"))
    train, test = (
        [
            directory
            for directory in directories
            if re.match(rf"{part}(ing)?([\W_]|$)", directory.name.lower()) and _has_subdirectories(directory)
        ]
        for part in ("train", "test")
    )
    if test and not train:
        raise ValueError(
            f"{path} has test images in {test[0].name}/, but no directory whose name starts with train"
        )
    for part in (train, test):
        if len(part) > 1:
            raise ValueError(f"{path} has both {part[0].name}/ and {part[1].name}/; move one of them away")
    return train + test or [path]


def _has_subdirectories(directory: Path) -> bool:
    """Whether it holds directories, and so is no class that happens to be called "train"."""
    return any(directory.glob("*/"))


def _read_archives(files: Sequence[Path]) -> _Part:
    pixels, labels = [], []
    for file in files:
        try:
            with np.load(file) as archive:
                pixels.append(archive["images"])
                labels.append(archive["labels"].ravel())
        except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{file} is not an .npz file with the arrays `images` and `labels`") from error
        if len(pixels[-1]) != len(labels[-1]):
            raise ValueError(f"{file} has {len(pixels[-1])} images and {len(labels[-1])} labels")
    return np.concatenate(pixels), np.concatenate(labels), None


def _read_image_directory(directory: Path, resolution: int) -> _Part:
    has_times = (directory / "labeled_images").is_dir()
    files = [
        file
        for file in sorted(directory.glob("labeled_images/[0-9]*/*/*" if has_times else "[!.]*/**/*"))
        if file.suffix.lower() in datasets.folder.IMG_EXTENSIONS and not file.name.startswith(".")
    ]
    if not files:
        raise ValueError(f"{directory} has neither .npz files nor a subdirectory of images per class")
    pixels = np.empty((len(files), resolution, resolution, 3), np.uint8)
    for row, file in enumerate(files):
        with Image.open(file) as image:
            upright = ImageOps.exif_transpose(image).convert("RGB")
        pixels[row] = np.asarray(ImageOps.fit(upright, (resolution, resolution)))
    names = [file.relative_to(directory).parts for file in files]
    labels = np.array([parts[2 if has_times else 0] for parts in names])
    return pixels, labels, [int(parts[1]) for parts in names] if has_times else None


def _to_channels_first(pixels: np.ndarray) -> Tensor:
    images = pixels[..., None] if pixels.ndim == 3 else pixels
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[-1] not in (1, 3):
        raise ValueError(
            f"images must be uint8 of shape (N, H, W) or (N, H, W, 3), not {pixels.dtype} {pixels.shape}"
        )
    return torch.from_numpy(images).permute(0, 3, 1, 2).expand(-1, 3, -1, -1)


def _split_train_test(images: Images, source: str | Path) -> tuple[Images, Images]:
    is_test = torch.zeros(len(images.labels), dtype=torch.bool)
    for label in images.labels.unique():
        rows = (images.labels == label).nonzero().flatten()
        if len(rows) < 2:
            raise ValueError(f"{source} has a class with a single image")
        is_test[rows[1::_TEST_EVERY]] = True
    return images[~is_test], images[is_test]
