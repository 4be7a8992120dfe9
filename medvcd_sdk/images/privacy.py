"""Keep what the decoding libraries say, which can quote tags and file names, out of sight.

`warnings.catch_warnings` and log levels are shared by all threads. These filters instead ask
whether the current thread is reading an image, and let everything else through.
"""

import logging
import threading
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from medvcd_sdk.errors import InputError, MedVCDError
from medvcd_sdk.images.limits import DAMAGED
from medvcd_sdk.images.storage import storage_error

T = TypeVar("T")

# A logger's filters do not cover its children, so each is named.
_LOGGERS = (
    "pydicom",
    "pydicom.pixels.decoders.base",
    "pydicom.pixels.utils",
    "PIL.Image",
    "PIL.PngImagePlugin",
    "PIL.TiffImagePlugin",
    "imagecodecs",
    "nibabel.global",
)
_reading = ContextVar("reading", default=False)
_installing = threading.Lock()


class _MatchesWhileReading(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _reading.get()


class _WarningWhileReading(Warning, metaclass=_MatchesWhileReading):
    """As a filter's category, matches every warning from a thread that is reading an image."""


def _is_not_reading(record: logging.LogRecord) -> bool:
    return not _reading.get()


def _install_filters() -> None:
    with _installing:
        for name in _LOGGERS:
            logging.getLogger(name).addFilter(_is_not_reading)
        if not warnings.filters or warnings.filters[0][2] is not _WarningWhileReading:
            warnings.simplefilter("ignore", _WarningWhileReading)


def privately(read: Callable[[], T]) -> T:
    """Run `read` with no library's log record, warning or exception getting out."""
    _install_filters()
    token = _reading.set(True)
    try:
        return read()
    except MedVCDError as error:
        failure = type(error)(*error.args)
    except MemoryError:
        raise
    except Exception as error:
        failure = storage_error(error) or InputError(DAMAGED)
    finally:
        _reading.reset(token)
    raise failure  # Outside the handlers, so that not even __context__ holds the original.
