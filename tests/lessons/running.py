"""Runs a lesson's cells in this process, as they are shipped or as a student has changed them."""

import ast
import io
import re
from contextlib import redirect_stdout
from pathlib import Path

import nbformat

from llmlab.errors import gathering_warnings
from llmlab.widgets.base import Explorer, dispose

FOLDER = Path(__file__).parents[2] / "notebooks"
BLANK = re.compile(r"^(\w+) = \.\.\..*$", re.MULTILINE)


class Lesson:
    """Its variables are this object's attributes. Each of `changes` is (old text, new text)."""

    def __init__(self, number, *changes):
        self.read(number, *changes)
        self.names, self.printed = {}, ""
        self.results = [self.execute(source) for source in self.code]

    @classmethod
    def of_shell(cls, number, shell, printed):
        """The lesson that an IPython shell has just run."""
        lesson = cls.__new__(cls)
        lesson.read(number)
        lesson.names, lesson.printed = shell.user_ns, printed
        lesson.results = list(shell.user_ns["Out"].values())
        return lesson

    def read(self, number, *changes):
        self.number = number
        [path] = FOLDER.glob(f"{number:02}-*.ipynb")
        cells = nbformat.read(path, as_version=4).cells
        self.prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
        self.code = [cell.source for cell in cells if cell.cell_type == "code"]
        for old, new in changes:
            assert any(old in source for source in self.code), old
            self.code = [source.replace(old, new) for source in self.code]

    def __getattr__(self, name):
        return self.names[name]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if hasattr(server := self.names.get("server"), "stop"):
            server.stop()
        dispose(*(each for each in self.names.values() if isinstance(each, Explorer)))
        self.names.clear()

    def execute(self, source):
        """Gives the value of the last line, as a notebook would show it."""
        tree = ast.parse(source)
        last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
        result = ast.fix_missing_locations(ast.Expression(last))
        with redirect_stdout(io.StringIO()) as printed, gathering_warnings():
            exec(compile(tree, "cell", "exec"), self.names)
            value = eval(compile(result, "cell", "eval"), self.names)
        self.printed += printed.getvalue()
        return value

    def cell(self, text):
        return next(source for source in self.code if text in source)

    def answer(self, name, code):
        """Put `code` in place of the line `name = ...`, and run that cell."""
        return self.execute(BLANK.sub(lambda _: code, self.cell(f"{name} = ...")))

    @property
    def solutions(self):
        names = [blank[1] for source in self.code if (blank := BLANK.search(source))]
        found = re.findall(r"Solution</summary>\s*```python\n(.*?)```", self.prose, re.DOTALL)
        return dict(zip(names, found, strict=True))
