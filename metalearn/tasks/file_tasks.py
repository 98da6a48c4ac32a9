"""The base of the sources that have a file for each example, such as images."""

import hashlib
import json
from abc import abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metalearn.core.errors import require_choice, require_count
from metalearn.core.files import checksum
from metalearn.core.introspection import show_inherited_arguments
from metalearn.core.targets.labels import names_of
from metalearn.core.wording import setting
from metalearn.tasks.classes import ClassTasks
from metalearn.tasks.files import Decoded, Unreadable, decoded_once, in_threads
from metalearn.tasks.layouts import FileFormat, Layout
from metalearn.tasks.splits import one_for_each


class _Fingerprint(NamedTuple):
    """A file's checksum, and the digest and the bits from ``_examine``; or why it is unreadable."""

    checksum: str = ""
    digest: str = ""
    bits: int = 0
    fault: str = ""


class FileTasks(ClassTasks):
    """Episodes from files. Each is decoded once at the start, to find bad files and copies.

    Args:
        settings: What else decides the results of ``_examine``, for the key of the cache.
        split: ``"given"`` follows the splits that the data has; ``"random"`` pools them.
        workers: Threads that read the files.
        encoding: The encoding of a CSV that lists the files, if it is not UTF-8 or UTF-16.
        sheet: A workbook's sheet, if several have the columns.
    """

    def __init__(
        self,
        root: str | Path,
        form: FileFormat,
        settings: object,
        /,
        *,
        split: str = "given",
        workers: int = 4,
        encoding: str | None = None,
        sheet: str | None = None,
        **options: Any,
    ) -> None:
        require_choice("split", split, ("given", "random"))
        require_count("workers", workers)
        layout = Layout(form, options | {"encoding": encoding, "sheet": sheet})
        examples, noun = layout.examples(root), layout.noun
        fix = f"Set {setting('data.split', 'random')} to pool the {noun}s and hold out classes"
        claims = ((name, e.split) for e in examples if e.split for name in names_of(e.label))
        given = one_for_each(claims, "split", fix) if split == "given" else {}
        self._sources, self._workers = [example.source for example in examples], workers
        self._kept, texts = decoded_once(f"{noun}s", self._sources, settings, self._examine_all)
        pairs = [(e, _Fingerprint(*json.loads(t))) for e, t in zip(examples, texts, strict=True)]
        faults = (f"{e.name} ({f.fault})" for e, f in pairs if f.fault)
        layout.findings.leave_out(f"unreadable {noun}s", *faults)
        pairs = [(e, f) for e, f in pairs if not f.fault]
        self._sources, self._bits = [e.source for e, _ in pairs], {f.bits for _, f in pairs}
        # The digest covers only what stays the same when the data set is copied or moved.
        listed = [(e.label, e.name, f.checksum) for e, f in pairs]
        self._digest = hashlib.sha256(ascii(listed).encode()).hexdigest()[:16]
        contents = ((e.name, f.digest) for e, f in pairs)
        super().__init__([e.label for e, _ in pairs], contents, given, layout.findings, **options)

    @abstractmethod
    def _examine(self, source: Any) -> tuple[bytes, int, bytes]:
        """The decoded content, its bits if it is a 16-bit image, and what to add to ``_kept``.

        It may raise ``Unreadable``.
        """

    def _examine_all(self) -> Decoded:
        kept, texts = bytearray(), []
        for fingerprint, own in in_threads(self._fingerprint, self._sources, self._workers):
            kept += own
            texts.append(json.dumps(fingerprint))
        return np.frombuffer(kept, np.uint8), texts

    def _fingerprint(self, source: Path | np.ndarray) -> tuple[_Fingerprint, bytes]:
        try:
            decoded, bits, kept = self._examine(source)
        except Unreadable as error:
            return _Fingerprint(fault=str(error)), b""
        crc = checksum(source.read_bytes() if isinstance(source, Path) else source.tobytes())
        return _Fingerprint(crc, hashlib.sha256(decoded).hexdigest()[:16], bits), kept


show_inherited_arguments(FileTasks)
