"""Every result that `check` and `tune` have had with one device model, software stack and version of the kernels.

It is what an interrupted `tune` resumes from, and what tells dispatch which configurations have passed or failed.
Each line is one record, and a later one replaces an earlier one.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
import torch

from triton_qsa import core, kernels
from triton_qsa.core import machine
from triton_qsa.core.files import create, lock, replace_file
from triton_qsa.core.op import Shape
from triton_qsa.dispatch import lookup
from triton_qsa.dispatch.table import Candidate, Result

PROOF = "proof"  # The trial that stands for all of `proving_trials`.

# A change anywhere in these ends every pass. The kernels take their sizes and limits from the second.
SOURCES = Path(kernels.__file__).parent, Path(core.__file__).parent


class Record(msgspec.Struct):
    shape: str
    trial: str
    result: Result


def _line(record: Record) -> bytes:
    return b"\n" + msgspec.json.encode(record)  # It starts anew even after a line that a crash cut short.


def _fingerprint(device: torch.device) -> str:
    sources = [source.read_bytes() for folder in SOURCES for source in sorted(folder.rglob("*.py"))]
    return hashlib.sha256(b"".join([json.dumps(machine.versions(device)).encode(), *sources])).hexdigest()[:12]


class Journal:
    def __init__(self, device: torch.device, folder: Path) -> None:
        self.path = folder / "journals" / f"{lookup.stem(machine.stack(device))}-{_fingerprint(device)}.jsonl"
        self._results: dict[tuple[str, Candidate], dict[str, Result]] = defaultdict(dict)
        self.problem: str | None = None  # Why it can't be read, with the remedy. Nothing has passed then.
        try:
            with suppress(FileNotFoundError):
                self._remember(self._read())
        except OSError as error:
            self.problem = f"the journal can't be read ({error}). Let this user read it, then restart"

    def _read(self) -> list[Record]:
        records = []
        for line in self.path.read_bytes().splitlines():
            with suppress(ValueError):
                records.append(msgspec.json.decode(line, type=Record))
        return records

    def _remember(self, records: list[Record]) -> None:
        for record in records:
            self._results[record.shape, record.result.candidate][record.trial] = record.result

    def touch(self) -> None:
        """Raises now, and not after the work, if nothing can be recorded."""
        try:
            with lock(self.path), self._open():
                pass
        except OSError as error:
            raise lookup.unusable(error) from None

    def _open(self) -> BinaryIO:
        create(self.path)
        return self.path.open("a+b")

    def add(self, shape: Shape, trial: str, result: Result) -> None:
        record = Record(str(shape), trial, result)
        with lock(self.path), self._open() as file:
            file.write(_line(record))
            file.flush()
            os.fsync(file.fileno())
        self._remember([record])

    def forget(self, trials: Collection[tuple[Shape, str]]) -> None:
        """Drops these trials' results, and the proof of whatever failed at their shapes, which must then earn it anew.

        Other passes stay, as a server may start at any time.
        """
        named = {(str(shape), trial) for shape, trial in trials}
        with lock(self.path):
            records = self._read()
            self._remember(records)
            failed = {(str(shape), candidate) for shape, _ in trials for candidate in self.faults(shape)}
            kept = [
                record
                for record in records
                if (record.shape, record.trial) not in named
                and not (record.trial == PROOF and (record.shape, record.result.candidate) in failed)
            ]
            replace_file(self.path, b"".join(map(_line, kept)))
        self._results.clear()
        self._remember(kept)

    def results(self, shape: Shape, trial: str) -> dict[Candidate, Result]:
        return {
            candidate: trials[trial]
            for (own, candidate), trials in self._results.items()
            if own == str(shape) and trial in trials
        }

    def faults(self, shape: Shape) -> dict[Candidate, str]:
        """What has failed any trial of the shape, and how."""
        found = {candidate: self.fault(shape, candidate) for own, candidate in self._results if own == str(shape)}
        return {candidate: fault for candidate, fault in found.items() if fault}

    def fault(self, shape: Shape, candidate: Candidate) -> str | None:
        trials = self._results.get((str(shape), candidate), {})
        return next((f"{trial}: {result.fault}" for trial, result in trials.items() if result.fault), None)

    def passed(self, shape: Shape, candidate: Candidate) -> bool:
        return PROOF in self._results.get((str(shape), candidate), {}) and not self.fault(shape, candidate)
