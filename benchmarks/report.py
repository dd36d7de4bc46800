"""Writes the tables of docs/benchmarks.md, and the charts of steps, from docs/results/.

A table follows a comment such as `<!-- steps.recipes -->`, which names its function in tables/.
"""

import re
from pathlib import Path

from benchmarks import chart
from benchmarks.tables import operations, steps
from benchmarks.tables.results import Results

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
RESULTS = Results(PAGE.with_name("results"))
TABLE = re.compile(r"^(<!-- (steps|operations)\.(\w+) -->\n)(?:\|.*\n)*", re.M)


def with_tables(page: str, results: Results) -> str:
    def table(found: re.Match[str]) -> str:
        heading, *rows = getattr(steps if found[2] == "steps" else operations, found[3])(results)
        lines = heading, ["---"] * len(heading), *rows
        return found[1] + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)

    return TABLE.sub(table, page)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text("utf-8"), RESULTS), "utf-8")
    chart.draw_steps(RESULTS)
    chart.draw_memory(RESULTS)
