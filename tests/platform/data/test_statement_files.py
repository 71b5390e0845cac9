"""Reading files of labelled statements."""

import pytest

from tsplat.data.userfiles import read_items
from tsplat.errors import TsplatError


@pytest.mark.parametrize(
    "text",
    [
        "statement,label\nIt is so.,1E+00\nNone,0\n",
        "\ufeffMy set\r\n\r\n Label ;Statement\r\nTRUE;It is so.\r\n0,0;None\r\n",
        "statement\tlabel\nIt is so.\tyes\nNone\tfalse\n",
    ],
)
def test_statement_files_are_parsed_and_invalid_rows_are_counted(tmp_path, text):
    (path := tmp_path / "s.csv").write_text(text, newline="")
    assert [(row.item.candidates, row.item.label) for row in read_items(path)] == [(("It is so.",), 0), (("None",), -1)]
    path.write_text("statement,label\nOne,2\n,1\nThree,\n")
    with pytest.raises(TsplatError, match="3 bad rows"):
        read_items(path)
