import re
from pathlib import Path

import pytest

from pretrax.configs.reference import reference

ROOT = Path(__file__).parents[1]


def test_the_settings_page_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == reference() + "\n", "run make docs"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (file or page.name)).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [title.lower().replace(" ", "-") for title in headings]
