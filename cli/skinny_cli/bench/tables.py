"""The tables that the manual shows for each suite, from its rows and its summary."""

import itertools
from collections.abc import Callable

from .common import BASELINE, Row, mean

Tables = dict[str, list[Row]]  # by the sentence that introduces each, which may be empty


def _over(row: Row, numerator: str, denominator: str) -> float | None:
    return row[numerator] / row[denominator] if numerator in row and denominator in row else None


def _mean(rows: list[Row], numerator: str, denominator: str) -> float | None:
    return mean(rows, numerator, denominator) if {numerator, denominator} <= rows[0].keys() else None


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def _held_to(line: Row) -> str | None:
    return line.get("target") and line["target"] + ("" if line["met"] else ", **missed**")


def _summary(rows: list[Row], summary: list[Row]) -> Tables:
    lines = [{"Figure": s["what"], "Value": s["value"], "Target": _held_to(s), "Case": s.get("case")} for s in summary]
    return {"": lines}


def _calls(rows: list[Row], summary: list[Row]) -> Tables:
    def amount(row: Row, column: str) -> str | None:
        return row[column] and f"{row[column]:.{2 if row[column] < 100 else 0}f} {row['unit']}"

    lines = [
        {"Case": row["name"], "Figure": row["what"], "Decoding": row["decoding"], "Ours": amount(row, "ours")}
        | {"Against": amount(row, "against"), "Ratio": row["against"] and row["value"], "Target": _held_to(row)}
        for row in rows
    ]
    return {"": lines}


def _generate(rows: list[Row], summary: list[Row]) -> Tables:
    def case(row: Row) -> Row:
        return {
            "Shape, batch, prompt": row["case"].replace("batch ", "").replace("prompt ", ""),
            "Weights": row["weights"],
        }

    speeds = [
        case(row)
        | {"Floor": row.get("floor"), "Compiled": row.get("compiled"), "Ours": row["ours"], "PDL off": row["no PDL"]}
        | {"After `tune`": row.get("tuned"), "x compiled": _over(row, "compiled", "ours")}
        | {
            "The same, PDL off": _over(row, "compiled", "no PDL"),
            "Share of the floor": _percent(_over(row, "floor", "ours")),
            "Time over the baseline's": row.get("ours / baseline"),
        }
        for row in rows
    ]
    costs = [
        case(row)
        | {
            "`accelerate`, s": row["accelerate, s"],
            "First call, s": row["first call, s"],
            "`tune`, s": row.get("tune, s"),
        }
        | {"Prefill / stock's": _over(row, "prefill", "stock prefill")}
        | {"Eager step, ms": row.get("step"), "Stock's": row.get("stock step")}
        for row in rows
    ]
    about_costs = (
        "`accelerate`'s time includes quantising, the first call's is what it takes beyond a warm one, and `tune` does "
        "not repeat what an earlier line tuned."
    )
    if "prefill" in rows[0]:
        about_costs += (
            " Prefill is a `generate` of one token. An eager step is one call of the model on one token; the host "
            "bounds it, so it varies with the CPU."
        )
    return {"": speeds, about_costs: costs}


def _rows(rows: list[Row], summary: list[Row]) -> Tables:
    def line(row: Row) -> Row:
        flashinfer = min((row[name] for name in row if name.startswith("FlashInfer")), default=None)
        peers = {"Liger": row.get("Liger"), "FlashInfer": flashinfer, "Compiled": row.get("compiled")}
        mixed = {
            "x the best": row.get("ratio"),
            "Mixed: ours": row.get("ours, mixed"),
            "the best": row.get("best, mixed"),
        }
        return {"Rows": row["rows"], "Ours": row["ours"], "PDL off": row["no PDL"], **peers, **mixed}

    titles = {"norm": "Add, RMSNorm and cast:", "SwiGLU": "SwiGLU and cast:"}
    return {title: [line(row) for row in rows if row["op"] == op] for op, title in titles.items()}


def _attention(rows: list[Row], summary: list[Row]) -> Tables:
    lines = [
        {"Heads of": row["name"], "Cache, MB": round(row["MB"]), "Ours": row["ours"], "torch": row["torch"]}
        | {"Share of the floor": share["value"], "Target": _held_to(share)}
        for row, share in zip(rows, summary, strict=True)
    ]
    return {"": lines}


def _mlp(rows: list[Row], summary: list[Row]) -> Tables:
    names = {"sizes": "Hidden / intermediate", "floor": "Floor", "compiled": "Compiled", "ours": "Fused, 16-bit x"}
    names |= {"ours, unfused": "Separate, 16-bit x", "ours, FP8 x": "Separate, FP8 x"}
    times = [{title: row[name] for name, title in names.items()} for row in rows]
    return {"": times, "In the mean:": _summary(rows, summary)[""]}


def _lowbit(rows: list[Row], summary: list[Row]) -> Tables:
    def group(row: Row) -> tuple[int, bool]:
        return row["bits"], row["M"] > 8

    lines = []
    for (bits, _), members in itertools.groupby(sorted(rows, key=group), group):
        some = list(members)
        worst = min((row["best peer"] / row["ours"] for row in some if "best peer" in row), default=None)
        best = {"x the best": _mean(some, "best peer", "ours"), "The same, PDL off": _mean(some, "best peer", "no PDL")}
        lines.append(
            {"Bits": bits, "Rows": " and ".join(map(str, sorted({row["M"] for row in some})))}
            | {f"x {peer}": _mean(some, peer, "ours") for peer in ("Humming", "GemLite", "torch")}
            | (best | {"Worst case": worst} if "Humming" in rows[0] else {})
            | {"Share of the floor": _percent(mean(some, "floor", "ours"))}
            | {"Time over the baseline's": _mean(some, "ours", f"{BASELINE}ours")}
        )
    return {"": lines}


def _bitserial(rows: list[Row], summary: list[Row]) -> Tables:
    lines = []
    for bits in dict.fromkeys(tuple(row["bits"]) for row in rows):
        some = [row for row in rows if tuple(row["bits"]) == bits]
        counts = sorted({row["M"] for row in some})
        speeds = {f"M = {m}": mean([row for row in some if row["M"] == m], "torch", "ours") for m in counts}
        lines.append({"Data x weight bits": " x ".join(map(str, bits)), **speeds})
    return {"Our speed over torch's, for M rows:": lines}


def _host(rows: list[Row], summary: list[Row]) -> Tables:
    times = [
        {"Call": f"`{r['call']}`", "Ours": r["ours"], "torch": r["torch"], "Bytes beyond the output": r["extra bytes"]}
        for r in rows
    ]
    return {"": times, "Against the targets:": _summary(rows, summary)[""]}


TABLES: dict[str, Callable[[list[Row], list[Row]], Tables]] = {
    "generate": _generate,
    "calls": _calls,
    "experts": _calls,
    "speculation": _calls,
    "gemm": _summary,
    "tuned": _summary,
    "sweep": _summary,
    "rows": _rows,
    "attention": _attention,
    "mlp": _mlp,
    "lowbit": _lowbit,
    "bitserial": _bitserial,
    "host": _host,
    "interfaces": _summary,
}
