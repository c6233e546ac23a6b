"""A file of timings: a line that describes the GPU, and then a line for each problem."""

import json
import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from skinny_kernels.ops.attention.choice import AttentionProblem, Partition, choose_attention
from skinny_kernels.ops.linear.choice import VENDOR, choose
from skinny_kernels.ops.linear.problem import Choice, Problem
from skinny_kernels.runtime.devices import Gpu
from skinny_kernels.runtime.manifest import read_manifest
from skinny_kernels.runtime.plans import force
from skinny_kernels.tools.samples import Decoding

FOLDER = Path(__file__).parent / "timings"


class Record(NamedTuple):
    gpu: Gpu
    problem: Any
    pdl: bool
    held_out: bool  # nothing may be fitted to it
    length: int  # of attention's cache; 0 for a GEMM
    times: dict[Any, float]  # microseconds for each way

    def default(self) -> Any:
        p = self.problem
        with force(pdl=self.pdl, tuned=False):
            return (
                choose_attention(self.gpu, p) if self.length else choose(self.gpu, p, p.n, None, VENDOR in self.times)
            )

    def regret(self) -> float:
        """The default way's time over the best one's; NaN if no way with the same launches was timed."""
        default = self.default()
        alike = (time for way, time in self.times.items() if self._launches(way) == self._launches(default))
        return self.times.get(default, next(alike, math.nan)) / min(self.times.values())

    def _launches(self, way: Any) -> Any:
        """Partitions that differ only past this cache's end are launched alike."""
        if not self.length:
            return way
        launched = way.splits_for(Decoding.capacity(self.length) - 1)
        return way.variant, launched, way.splits_for(self.length), launched > 1 and way.merger(self.gpu.manifest)


def mean_regret(records: Iterable[Record]) -> float:
    """A way that was not timed was not promising, and counts as the worst that was."""
    regrets = ((record.regret(), record.times.values()) for record in records)
    return statistics.geometric_mean(max(times) / min(times) if math.isnan(r) else r for r, times in regrets)


def write(file: Path, about: dict[str, Any], records: Sequence[Record]) -> None:
    names = sorted({way.variant.name for record in records for way in record.times if not isinstance(way, str)})
    lines = [about | {"variants": names}]
    for record in records:
        times = [
            [way, round(time, 2)] if isinstance(way, str) else [names.index(way.variant.name), *way[1:], round(time, 2)]
            for way, time in record.times.items()
        ]
        lines.append({name: value for name, value in record._asdict().items() if name != "gpu"} | {"times": times})
    file.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))


def read(file: Path) -> list[Record]:
    """Without the timings of variants that have left the catalogue."""
    about, *lines = map(json.loads, file.read_text().splitlines())
    absent: Any = None  # a choice needs no driver
    gpu = Gpu(read_manifest(about["target"]), absent, 0, about["units"], absent, absent, absent, about["gpu"])
    built = {variant.name: variant for variant in gpu.manifest.variants}
    records = []
    for line in lines:
        problem, way = (AttentionProblem, Partition) if line["length"] else (Problem, Choice)
        times: dict[Any, float] = {}
        for runner, *settings, time in line.pop("times"):
            if isinstance(runner, str):
                times[runner] = time
            elif variant := built.get(about["variants"][runner]):
                times[way(variant, *settings)] = time
        fields = (tuple(value) if isinstance(value, list) else value for value in line.pop("problem"))
        records.append(Record(gpu, problem(*fields), **line, times=times))  # type: ignore[arg-type]
    return records
