"""LaTeX tables: their markup, and that they compile."""

import re
import shutil
import subprocess

import pytest
from catalog_builder import TEST_ITEMS, CatalogBuilder

import tsplat
from tsplat_jobs.report.latex import render_latex
from tsplat_jobs.results.outputs import Number, Table, mark_best

AWKWARD_NAMES = [
    "a_b & 50%",
    "[1]*",
    r"$x^2$ \input{y} #~<|>",
    'naïve “ą” "β" 中文 🙂 \x00',
    "--flag\n\nline",
    "x" * 5000,
]


def test_a_table_has_rules_a_label_aligned_numbers_and_the_best_in_bold():
    cells = mark_best([Number(61.04, 55, 66), Number(60.96, 55, 66), Number(-7.5, -9, 1), None])
    rows = [*zip("abcd", cells, strict=True), ("items", 300)]
    latex = render_latex(Table("Caption.", ["Method", "Accuracy"], rows, footer_row_count=1), "summary-1")
    assert re.findall(r"\\(\w+)rule", latex) == ["top", "mid", "mid", "bottom"] and r"\hline" not in latex
    assert r"\caption{Caption.}\label{tab:summary-1}" in latex and r"{@{}lr@" in latex
    assert re.findall(r"^(\w) & \{\\fontseries\{b\}\\selectfont 61.0\}", latex, re.MULTILINE) == ["a", "b"]
    assert "c & $-$7.5 &" in latex and r"items & 300\phantom{.0} &" in latex


def test_a_wide_table_continues_with_its_row_labels():
    cells = [Number(index, 0, 99) for index in range(10, 19)]
    latex = render_latex(Table("Caption.", ["Method", "Seeds", *"abcdefghi"], [["probe", 3, *cells]]), "wide")
    assert re.findall(r"^probe & (.*) \\\\", latex, re.MULTILINE) == [
        "3 & 10.0 & 11.0 & 12.0 & 13.0 & 14.0",
        "15.0 & 16.0 & 17.0 & 18.0",
    ]
    assert latex.count(r"\label") == 1


def test_every_table_compiles_and_fits_the_page(workspace, llama, tmp_path):
    if not (engine := shutil.which("pdflatex")):
        pytest.skip("needs pdflatex")
    builder = CatalogBuilder(workspace, llama)
    builder.add_run("likelihood", targets=TEST_ITEMS)
    builder.add_run("probe", "a", targets=TEST_ITEMS)
    scores = {item.id: list(range(len(item.candidates))) for item in TEST_ITEMS["b"]}
    tsplat.record_scores(workspace, scores, model=builder.cache.model, method=AWKWARD_NAMES[0], target="b")
    sections = builder.build_outputs().values()
    tables = [output for outputs in sections for output in outputs if isinstance(output, Table)]
    assert any(AWKWARD_NAMES[0] in row for table in tables for row in table.rows)
    rows = [[name, *[Number(-1, -2, 3, 4, is_best=True)] * 2 * len(AWKWARD_NAMES)] for name in AWKWARD_NAMES]
    tables.append(Table(" ".join(AWKWARD_NAMES[:-1]), ["", *(name[:40] for name in 2 * AWKWARD_NAMES)], rows))
    tables.append(Table("Many pages.", ["Run"], [[index] for index in range(200)]))

    body = "\\clearpage\n".join(render_latex(table, f"table-{index}") for index, table in enumerate(tables))
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "tables.tex").write_text(f"{preamble}\n{body}\\end{{document}}\n")
    command = [engine, "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "tables.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
    assert process.returncode == 0, process.stdout[-2000:]
    assert "Float too large" not in process.stdout
