"""`rushlight report --html`: one page that needs no other file."""

from rushlight.cli.page.sections import write_page

__all__ = ["write_page"]
