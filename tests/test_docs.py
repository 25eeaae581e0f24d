import re
from pathlib import Path

import pytest

from keepwire.settings.intake import Intake
from keepwire.settings.server import Settings
from keepwire.settings.sources import load
from keepwire.settings.tenancy import Account, App, ChannelRule, Plan, Webhook

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("section", [Settings, App, ChannelRule, Webhook, Plan, Account, Intake])
def test_every_setting_is_in_the_manual(section):
    manual = "".join(page.read_text() for page in PAGES)
    assert [
        name for name in section.model_fields if not re.search(rf"`{name}\b|^{name} =", manual, re.M)
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_example_configuration_is_valid(tmp_path):
    example = re.search(r"```toml\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.DOTALL)
    (tmp_path / "example.toml").write_text(example[1])
    assert load(tmp_path / "example.toml", environ={}).apps[0].channels[0].history == 1000
