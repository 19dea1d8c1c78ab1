import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fedcv.report.formats import Cell, Table, as_latex
from fedcv.report.tables import differences_table, heat_table, scores_table, traffic_table
from tests.report.test_numbers import result

pytestmark = pytest.mark.slow

NAMES = [
    *("fed_avg", "100% R&D", "H²-FedMVC, ε 8", "[x] *$#{}~^\\", "Łódź café ą 東京 Ж", "W" * 60, "--'`\"<>|"),
    "fedprox, trainer.callbacks.mu=0.02, model.lr=0.001, a rather long name for a method",
]
SCORES = ["seen/top1", "global/seen/top1", "unseen/top1", "unseen/top5", "my_own%score&more_" * 3]


def tables():
    rows = {}
    for number, name in enumerate(NAMES):
        rows[name] = {seed: result(0.1 * number + 0.15 * seed, name="seen/top1") for seed in range(3)}
        for run in rows[name].values():
            run.summary["metrics"] |= dict.fromkeys(SCORES, run.score("seen/top1"))
            run.summary["personal"] = ["seen"] * (number % 2)
    yield scores_table(rows, SCORES[:3], NAMES[1], NAMES[:1], 0.01, {NAMES[2]: "1 of 3 diverged"})
    yield scores_table(rows, SCORES, None, NAMES, 0.01)
    yield from (differences_table(rows, "seen/top1", NAMES[5]), traffic_table(rows))
    names = [f"class_{number}" for number in range(50)]
    yield heat_table(
        "Large", [{"rows": names, "columns": names[:15], "values": [[1234] * 15] * 50, "note": "", "corner": "a \\ b"}]
    )
    yield Table("Five", list("abcde"), [(name, [Cell("a rather long text in a cell")] * 4) for name in NAMES])
    yield Table("Text", ["a", "b"], [("c", [Cell(" ".join(NAMES))])])


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["84.8 ± 2.5", "100.0", "84.7 ± 5.7", "70.9"], "table"),
        (["84.8 ± 12.5†"] * 4, "table*"),
        (["a rather long text in a cell"] * 4, "table*"),
    ],
)
def test_five_columns_stay_one_table(cells, kind):
    text = as_latex(Table("Scores", ["Method", *"abcd"], [("Linear ridge, with more words", [*map(Cell, cells)])]))
    assert re.findall(r"\\begin\{(.*?)\}", text) == [kind, "tabular"]
    assert sum(map(float, re.findall(r"p\{([\d.]+)", text))) < 1


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on the PATH")
@pytest.mark.parametrize(
    ("size", "packages"), [("twocolumn,10pt", ""), ("twocolumn,11pt", r"\usepackage{booktabs}"), ("10pt", "")]
)
def test_the_latex_compiles_and_fits_its_page(size, packages):
    body = "\\clearpage\n".join(map(as_latex, tables()))
    start = rf"\documentclass[{size}]{{article}}{packages}\begin{{document}}"
    Path("paper.tex").write_text(f"{start}\n{body}\\end{{document}}\n", encoding="utf-8")
    done = subprocess.run(["pdflatex", "-interaction=batchmode", "-no-shell-escape", "paper.tex"], capture_output=True)
    log = Path("paper.log").read_text(errors="replace")
    assert not re.findall(r"^(?:!|Overfull|Missing character|.*Float too large).*\n.*", log, re.MULTILINE)
    assert not done.returncode and r"\textbf" in body and r"100\% R\&D" in body and r"fed\_avg" in body
