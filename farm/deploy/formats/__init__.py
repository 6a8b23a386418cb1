"""What each program that loads an engine asks of it, and the files that it reads."""

from farm.deploy.formats.base import Format
from farm.deploy.formats.onnxruntime import OnnxRuntimeFormat
from farm.deploy.formats.triton import TritonFormat
from farm.deploy.formats.ultralytics import UltralyticsFormat

FORMATS = {each.name: each for each in (Format(), UltralyticsFormat(), OnnxRuntimeFormat(), TritonFormat())}
