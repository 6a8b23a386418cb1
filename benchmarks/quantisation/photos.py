"""Write views of the photos that scikit-image ships, as ResNet-50 takes them.

    python benchmarks/quantisation/photos.py FOLDER

It needs the zoo's requirements.txt, not farm. No photo is both in calibration/ and in unseen/.
"""

import sys
from pathlib import Path

import numpy as np
from skimage import color, data, transform

SETS = {
    "calibration": "stereo_motorcycle camera coins clock brick grass gravel retina hubble_deep_field "
    "immunohistochemistry",
    "unseen": "chelsea coffee astronaut rocket",
}


def views(photo):
    """The whole photo, and four fifths of it from each corner."""
    height, width = (4 * size // 5 for size in photo.shape[:2])
    yield photo
    for rows in (slice(height), slice(-height, None)):
        for columns in (slice(width), slice(-width, None)):
            yield photo[rows, columns]


def pixels(name):
    photo = getattr(data, name)()
    photo = photo[0] if isinstance(photo, tuple) else photo
    photo = color.gray2rgb(photo) if photo.ndim == 2 else photo
    resized = np.stack([transform.resize(view, (224, 224)) for view in views(photo)])
    scaled = (resized - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return scaled.transpose(0, 3, 1, 2).astype(np.float32, order="C")


if __name__ == "__main__":
    for kind, names in SETS.items():
        (folder := Path(sys.argv[1], kind)).mkdir(parents=True, exist_ok=True)
        for name in names.split():
            np.savez(folder / f"{name}.npz", pixel_values=pixels(name))
