"""The manual's figures are those of the results' files."""

import json
import re
import shutil

from benchmarks.report import PAGE, RESULTS, TABLE, with_tables
from benchmarks.tables.results import Results

TEXT = PAGE.read_text("utf-8")


def test_each_table_is_what_the_report_writes():
    assert with_tables(TEXT, RESULTS) == TEXT, "Run `python -m benchmarks.report`."


def test_no_table_of_figures_is_typed():
    assert not re.findall(r"^\|.*\| \**\d[\d.,]*[ *%].*", TABLE.sub("", TEXT), re.M)


def test_a_new_result_changes_its_row(tmp_path):
    path = shutil.copytree(RESULTS.folder, tmp_path / "results") / "step-1.2B.json"
    report = json.loads(path.read_text())
    report["rows"]["pip+us"]["speed"] = 0.1234
    path.write_text(json.dumps(report))
    (line,) = set(with_tables(TEXT, Results(path.parent)).splitlines()) - set(TEXT.splitlines())
    assert re.match(r"\|  \| \*\*pip with us\*\* \| \d+ \| 0\.123 \|", line)
