"""The report on an importance matrix."""

from dataclasses import dataclass
from typing import Any

import q7x2
from q7x2.io.display import Displayed, Row, Table, listed
from q7x2.reports.inventory import Scan, count_non_finite

_HEADER = ("Tensor", "Columns", "Inputs", "Mean square", "Largest", "Smallest", "Active")
_EXPERT_HEADER = ("Experts", "Fewest inputs")


@dataclass(frozen=True, repr=False, kw_only=True)
class ImatrixReport(Displayed):
    """What `describe` finds in an importance matrix. `q7x2 imatrix --show` prints it too.

    Attributes:
        experts: The number of expert matrices, summed over the entries that have experts.
        experts_reached: How many of those received at least one token.
        entries: For each weight, the fields of `Imatrix.statistics()`.
        check: The scan for non-finite values, if one was asked for.
    """

    source: str | None
    container: str = "imatrix"
    datasets: list[str]
    chunk_count: int
    chunk_size: int
    entry_count: int
    experts: int
    experts_reached: int
    entries: list[dict[str, Any]]
    check: Scan | None

    @property
    def coverage(self) -> str | None:
        """A sentence on how many experts the text reached, or None for a dense model."""
        if not self.experts:
            return None
        summary = f"Tokens reached {self.experts_reached:,} of {self.experts:,} expert matrices."
        if self.experts_reached == self.experts:
            return summary
        return f"{summary} The rest get uniform importance; more varied text reaches more."

    def _title(self) -> str:
        return self.source or "Importance matrix"

    def _tables(self) -> list[Table]:
        summary: list[Row] = [
            ("Importance matrix", f"{self.entry_count:,} entries"),
            *listed("Datasets", self.datasets),
            ("Chunks", f"{self.chunk_count:,} of {self.chunk_size:,} tokens"),
        ]
        if self.coverage:
            summary.append(("Experts", self.coverage))
        if self.check:
            summary += self.check.rows()
        header = _HEADER + _EXPERT_HEADER if self.experts else _HEADER
        rows = [_row(entry)[: len(header)] for entry in self.entries]
        return [Table(summary), Table(rows, header, align="<>")]


def report_of_imatrix(imatrix: "q7x2.Imatrix", source: str | None, check: bool) -> ImatrixReport:
    entries = sorted(imatrix.statistics(), key=lambda entry: _by_layer(entry.name))
    routed = [entry for entry in entries if entry.experts > 1]
    found = Scan()
    for name, entry in imatrix.entries.items():
        found.add(name, entry.sums.size, count_non_finite(entry.sums))
    return ImatrixReport(
        source=source,
        datasets=list(imatrix.datasets),
        chunk_count=imatrix.chunk_count,
        chunk_size=imatrix.chunk_size,
        entry_count=len(entries),
        experts=sum(entry.experts for entry in routed),
        experts_reached=sum(entry.experts_reached for entry in routed),
        entries=[entry._asdict() for entry in entries],
        check=found if check else None,
    )


def _row(entry: dict[str, Any]) -> Row:
    is_routed = entry["experts"] > 1
    return (
        entry["name"],
        f"{entry['columns']:,}",
        f"{entry['inputs']:,}",
        *(f"{entry[key]:.3g}" for key in ("mean", "maximum", "minimum")),
        f"{entry['active']:.1%}",
        f"{entry['experts_reached']}/{entry['experts']}" if is_routed else "",
        f"{entry['fewest_inputs']:,}" if is_routed else "",
    )


def _by_layer(name: str) -> list[str]:
    """A sort key that puts layer 2 before layer 10."""
    return [part.zfill(8) if part.isdecimal() else part for part in name.split(".")]
