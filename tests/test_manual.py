"""The manual names all that a user can type or read, and everything that it names exists."""

import re

import pytest
import typer.main
from prometheus_client.parser import text_string_to_metric_families

from mlxserve.cli.main import app
from mlxserve.text.codec import TextCodec
from tests.server.support import serve
from tests.support import ROOT
from tests.text.support import smollm_assets

README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))
MANUAL = "\n".join(page.read_text() for page in PAGES)
# A path in the manual starts at the repository or at the package.
SOURCE_ROOTS = (ROOT, ROOT / "mlxserve")
SOURCE_FOLDERS = {
    ".ci",
    "benchmarks",
    "configs",
    "cpu_kernels",
    "metal_kernels",
    "mlxserve",
    "scripts",
    "tests",
} | {init.parent.name for init in (ROOT / "mlxserve").glob("*/__init__.py")}
SOURCE_SUFFIXES = (".py", ".pyi", ".h", ".cpp", ".metal")


@pytest.fixture(scope="module")
def endpoint():
    with serve(TextCodec(smollm_assets())) as endpoint:
        yield endpoint


def missing(names, text=MANUAL):
    """Returns the names that the text lacks as whole words: `--host` is not found in `--hostfile`."""
    assert names
    return sorted(name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w/-])", text))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(command=None, name="mlxserve"):
    command = command or typer.main.get_command(app)
    yield name, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{name} {word}")


def flags(command):
    return {
        flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag.startswith("-")
    }


def test_every_link_leads_somewhere():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in (README, ROOT / "CHANGELOG.md", *PAGES)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {target for target, _ in links(README)} == set()


def test_every_command_is_in_the_reference():
    assert missing(dict(commands()), (ROOT / "docs/cli.md").read_text()) == []


def test_every_flag_of_every_command_is_in_the_manual():
    assert missing({flag for _, command in commands() for flag in flags(command)}) == []


def test_every_server_flag_is_in_the_reference():
    """A mention on another page, or in an example, does not say what a flag means."""
    reference = prose(ROOT / "docs/cli.md") + prose(ROOT / "docs/switching.md")  # which has vLLM's flags
    assert missing(flags(dict(commands())["mlxserve serve"]), reference) == []


def test_every_route_is_in_the_manual(endpoint):
    paths = {route.path for route in endpoint.app.routes}
    api_paths = {path for path in paths if path != "/" and not path.startswith("/dashboard/")}
    assert missing({re.sub(r"[^/]*\{.*\}", "{id}", path) for path in api_paths}) == []


def test_every_metric_is_in_the_manual(endpoint):
    names = {
        family.name + ("_total" if family.type == "counter" else "")
        for family in text_string_to_metric_families(endpoint.http.get("/metrics").text)
        if not family.name.endswith("_created")
    }
    own = {name for name in names if name.startswith("mlxserve_")}
    assert missing(own) == []
    assert missing({name.removeprefix("vllm:") for name in names - own}) == []
    assert set(re.findall(r"`(mlxserve_\w+[a-z])`", MANUAL)) - own == set()


def test_every_source_path_in_the_manual_exists():
    # A word in double quotes is a value in some config, such as "mlxserve/local".
    words = re.findall(r'(?<![\w./~$"-])[\w.-]+(?:/[\w.-]*)*', README.read_text() + MANUAL)
    paths = {
        path
        for path in (word.rstrip(".") for word in words)
        if "/" in path and (path.split("/")[0] in SOURCE_FOLDERS or path.endswith(SOURCE_SUFFIXES))
    }
    assert paths
    assert [path for path in paths if not any((root / path).exists() for root in SOURCE_ROOTS)] == []
