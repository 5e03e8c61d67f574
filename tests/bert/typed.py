"""The forms in which editors and systems save one and the same text."""

import codecs
from collections.abc import Callable

SAVED_FORMS: dict[str, Callable[[str], bytes]] = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "trailing spaces": lambda text: text.replace("\n", " \t \n").encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
}
