import re

import typer.main

from mlxserve.cli.main import app
from tests.support import ROOT

README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in (README, *PAGES)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {target for target, _ in links(README)} == set()


def test_every_command_and_flag_of_serve_is_in_the_reference():
    reference = (ROOT / "docs" / "cli.md").read_text()
    commands = typer.main.get_command(app).commands
    flags = [each.opts for each in commands["serve"].params if each.opts[0].startswith("--")]
    assert [name for name in commands if f"`mlxserve {name}" not in reference] == []
    assert [names for names in flags if not any(name.removeprefix("--") in reference for name in names)] == []
