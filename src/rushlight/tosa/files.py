"""Compiles one region to one TOSA file. Whole methods and partitions both come through here."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rushlight.bundle.manifest import Contents, Manifest
from rushlight.bundle.tosa import Check, CommandStream, GraphUse, Role, TosaFile, TosaPort
from rushlight.errors import describe
from rushlight.ir.program import Region
from rushlight.tosa.devices import Npu
from rushlight.tosa.expansion import expand
from rushlight.tosa.graph import BasicBlock, Problems, Tensor
from rushlight.tosa.narrowing import narrow
from rushlight.tosa.requirements import beyond_level_8k, extensions_of, profiles_of
from rushlight.tosa.serialisation import serialise
from rushlight.tosa.status import add_status
from rushlight.tosa.translation import translate
from rushlight.tosa.vela import compile_for_npu

Label = tuple[str, Role, int]
"""For one input or output of a file: the stem of its name, its role and its number."""


@dataclass(frozen=True)
class Draft:
    """A translated graph. It can be written to a file only if it has no problems."""

    main: BasicBlock
    checks: tuple[Check, ...]
    problems: Problems

    @property
    def operators(self) -> tuple[tuple[str, int], ...]:
        return tuple(sorted(Counter(operator.name for operator in self.main.walk()).items()))

    def write(
        self, path: str, inputs: Sequence[Label], outputs: Sequence[Label]
    ) -> tuple[TosaFile, bytes]:
        """There is one label for each of the region's parameters and results."""
        status: list[Label] = [("status", "status", 0)] if self.checks else []
        labels = dict(zip(self.main.inputs, inputs, strict=True))
        labels.update(zip(self.main.outputs, [*outputs, *status], strict=True))
        contents, names = serialise(self.main, {t: label[0] for t, label in labels.items()})

        def ports(tensors: Sequence[Tensor]) -> tuple[TosaPort, ...]:
            return tuple(TosaPort(names[t], t.dtype.name, t.shape, *labels[t][1:]) for t in tensors)

        passed = (describe(origin, limit) for origin, limit in beyond_level_8k(self.main))
        file = TosaFile(
            path,
            ports(self.main.inputs),
            ports(self.main.outputs),
            self.checks,
            profiles_of(self.main),
            extensions_of(self.main),
            tuple(dict.fromkeys(passed)),
        )
        return file, contents


class TosaFiles:
    """The TOSA files of one model, and what Vela makes of them if there is an NPU."""

    def __init__(self, npu: Npu | None) -> None:
        self.npu = npu
        self.contents: dict[str, Contents] = {}
        self.files: list[TosaFile] = []
        self._uses: list[GraphUse] = []
        self._streams: list[CommandStream] = []

    def add(
        self,
        name: str,
        graph: Draft,
        inputs: Sequence[Label],
        outputs: Sequence[Label],
        method: str,
        regions: tuple[str, ...] = (),
    ) -> None:
        stem = re.sub(r"\W", "_", name, flags=re.ASCII)
        while f"{stem}.tosa".lower() in map(str.lower, self.contents):
            stem += "_"
        file, data = graph.write(f"{stem}.tosa", inputs, outputs)
        self.contents[file.path] = data
        self.files.append(file)
        needs = (*file.profiles, *file.extensions, "no level" if file.beyond_level_8k else "8K")
        self._uses.append(GraphUse(file.path, method, regions, graph.operators, needs))
        if self.npu and file.outputs:
            stream, made = compile_for_npu(file, data, [*dict(graph.operators)], self.npu)
            self._streams.append(stream)
            self.contents |= made

    def listed_in(self, manifest: Manifest) -> Manifest:
        report = replace(manifest.report, graphs=tuple(self._uses), streams=tuple(self._streams))
        return replace(manifest, report=report, tosa_files=tuple(self.files))


def draft(region: Region, npu: Npu | None) -> Draft:
    problems: Problems = []
    checked, checks = add_status(narrow(expand(region), problems))
    main = translate(checked, problems)
    return Draft(main, checks, problems or (npu.problems(main) if npu else []))
