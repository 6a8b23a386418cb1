"""The reference of commands is that of the code."""

from docs.make_commands import PAGE, page


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "A command or an option has changed. Run:  make docs"
