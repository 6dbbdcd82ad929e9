"""Identify a file by its extension, and binary data by its first bytes."""

import codecs
import re
from pathlib import Path

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")

_BINARY_EXTENSIONS = (".bin", ".idx", ".tfrecord", ".tfrecords", ".safetensors", ".pkl", ".pt")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a]")
_MAX_CONTROL_FRACTION = 0.05  # Random bytes have 0.09.
_UTF16_AND_UTF32_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)

_EXTRACT = "Extract it, and name the extracted files."
_CONVERT = "Convert it to a text format."
_SIGNATURES = {
    rb".{257}ustar[\0 ]": f"a tar archive. {_EXTRACT}",
    rb"PK\x03\x04": f"a zip archive, or a document such as .docx or .xlsx. {_CONVERT} If it is an "
    "archive of text files, extract it.",
    rb"7z\xbc\xaf\x27\x1c": f"a 7z archive. {_EXTRACT}",
    rb"Rar!\x1a\x07": f"a RAR archive. {_EXTRACT}",
    rb"\x04\x22\x4d\x18": "compressed with LZ4. Decompress it.",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ\0": "compressed twice. Decompress it.",
    rb"PAR1\x15": "a Parquet file. Rename it to end in .parquet, or set data.format=parquet.",
    rb"ARROW1\0\0|\xff{4}..\0\0": "an Arrow file. Rename it to end in .arrow, or set "
    "data.format=arrow.",
    rb"%PDF-\d": f"a PDF document. {_CONVERT}",
    rb"\xd0\xcf\x11\xe0\xa1\xb1": f"a .doc or .xls document. {_CONVERT}",
    rb"\x93NUMPY": f"a NumPy array, not text. {_CONVERT}",
    rb"\x89HDF\r\n": f"an HDF5 file. {_CONVERT}",
    rb"SQLite format 3\0": f"an SQLite database. {_CONVERT}",
    rb"\x80[\x04\x05]\x95": f"a pickle, which is never loaded. {_CONVERT}",
    rb"\x89PNG\r\n|\xff\xd8\xff": "an image, not text. Leave it out.",
}


def format_of(path: Path) -> str:
    """Return the lower-case extension of `path`, ignoring that of its compression."""
    name = Path(path.name.lower())
    if name.suffix in COMPRESSIONS:
        name = Path(name.stem)
    return name.suffix


def describe_binary(path: Path, head: bytes, encoding: str) -> str | None:
    """Return the type of binary file that starts with `head`, with a remedy. None for text."""
    for signature, description in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return description
    extension = format_of(path)
    # Text in an undeclared UTF-16 has NUL bytes too, and gets the error about data.encoding.
    if extension in (".txt", ".csv", ".tsv", ".jsonl") or head.startswith(_UTF16_AND_UTF32_MARKS):
        return None
    text = head.decode(encoding, "replace")
    has_controls = len(_CONTROL_CHARACTER.findall(text)) > _MAX_CONTROL_FRACTION * len(text)
    # The last character of `head` may be incomplete.
    if has_controls or (extension in _BINARY_EXTENSIONS and "\ufffd" in text[:-1]):
        return f"a binary file, such as token ids or vectors, not text. {_CONVERT}"
    return None
