"""The options of the commands that read a user's file."""

from typing import Annotated

from typer import Option

Columns = Annotated[
    str | None,
    Option(help="Columns by role, as in question=goal,choices=sol1+sol2,answer=label.  [default: inferred]"),
]
QuestionTemplate = Annotated[
    str | None, Option(help="Builds the question from columns, as in '{premise} What was the {question}?'.")
]
Encoding = Annotated[str | None, Option(help="Of a text file.  [default: UTF-8, UTF-16 or Windows-1252]")]
Sheet = Annotated[str | None, Option(help="The worksheet of a workbook that has several tables.")]
GroupBy = Annotated[str | None, Option(help="A column whose values stay on one side of a split.")]
