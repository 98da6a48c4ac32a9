"""The base of the sources that have a file for each example, such as images."""

import hashlib
import json
import zlib
from abc import abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metalearn.core.errors import require_choice, require_count
from metalearn.core.introspection import show_inherited_arguments
from metalearn.core.targets.labels import names_of
from metalearn.core.wording import setting
from metalearn.tasks.classes import ClassTasks
from metalearn.tasks.files import Decoded, Unreadable, decoded_once, in_threads
from metalearn.tasks.layouts import FileKind, find_examples
from metalearn.tasks.splits import Findings, one_for_each


class _Fingerprint(NamedTuple):
    """A file's checksum, and the digest and the bits from ``_examine``; or why it is unreadable."""

    checksum: str = ""
    digest: str = ""
    bits: int = 0
    fault: str = ""


class FileTasks(ClassTasks):
    """Episodes from files. Each is read once at the start, to find bad files and copies.

    Args:
        decoders: What else decides which files are readable, for the key of the cache.
        split: ``"given"`` follows the splits that the data has; ``"random"`` pools them.
        workers: Threads that read the files.
        encoding: The encoding of a CSV that lists the files, if it is not UTF-8 or UTF-16.
        sheet: A workbook's sheet, if several have the columns.
    """

    def __init__(
        self,
        root: str | Path,
        kind: FileKind,
        decoders: object,
        legacy: bool,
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
        how, findings = options | {"encoding": encoding, "sheet": sheet}, Findings()
        examples = find_examples(Path(root).expanduser(), kind, findings, how, legacy=legacy)
        fix = f"Set {setting('data.split', 'random')} to pool the {kind.noun}s and hold out classes"
        claims = ((name, e.split) for e in examples if e.split for name in names_of(e.label))
        given = one_for_each(claims, "split", fix) if split == "given" else {}
        sources, self._workers = [example.source for example in examples], workers

        def read_all() -> Decoded:
            found = in_threads(self._fingerprint, sources, workers)
            return np.empty(0), list(map(json.dumps, found))

        texts = decoded_once(f"{kind.noun}s", sources, decoders, read_all)[1]
        pairs = [(e, _Fingerprint(*json.loads(t))) for e, t in zip(examples, texts, strict=True)]
        faults = (f"{e.name} ({f.fault})" for e, f in pairs if f.fault)
        findings.leave_out(f"unreadable {kind.noun}s", *faults)
        pairs = [(e, f) for e, f in pairs if not f.fault]
        self._sources, self._bits = [e.source for e, _ in pairs], {f.bits for _, f in pairs}
        # The digest covers only what stays the same when the data set is copied or moved.
        listed = [(e.label, e.name, f.checksum) for e, f in pairs]
        self._digest = hashlib.sha256(ascii(listed).encode()).hexdigest()[:16]
        contents = ((e.name, f.digest) for e, f in pairs)
        super().__init__([e.label for e, _ in pairs], contents, given, findings, **options)

    def describe(self) -> dict[str, object]:
        return super().describe() | {"content": self._digest}

    @abstractmethod
    def _examine(self, source: Any) -> tuple[bytes, int]:
        """The decoded content, and its bits if it is a 16-bit image. It may be ``Unreadable``."""

    def _fingerprint(self, source: Path | np.ndarray) -> _Fingerprint:
        try:
            decoded, bits = self._examine(source)
        except Unreadable as error:
            return _Fingerprint(fault=str(error))
        checksum = zlib.crc32(source.read_bytes() if isinstance(source, Path) else source.tobytes())
        return _Fingerprint(f"{checksum:08x}", hashlib.sha256(decoded).hexdigest()[:16], bits)


show_inherited_arguments(FileTasks)
