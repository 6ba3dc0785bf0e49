"""The manual's examples run, its links lead somewhere, and it names the whole public interface."""

import re
from pathlib import Path

import pytest

import safeops

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handles = []

    def noting(patch):
        return lambda: handles.append(patch()) or handles[-1]

    for name in ("patch_torch", "patch_transformers"):
        monkeypatch.setattr(safeops, name, noting(getattr(safeops, name)))
    names = {"__name__": "__main__"}
    with safeops.configure(on_fault="raise", timing="auto", max_skips=100, log=None, group=None):
        try:
            for number, example in enumerate(examples(page)):
                exec(compile(example, f"{page.name}, example {number + 1}", "exec"), names)
        finally:
            for handle in handles:
                handle.undo()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = [target.partition("#")[0] for target in re.findall(r"\]\(([^)]+)\)", prose) if "://" not in target]
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_interface_page_names_everything_public():
    page = (ROOT / "docs" / "interface.md").read_text()
    names = [*safeops.__all__, *safeops.SafeOpsError().to_dict()]
    assert [name for name in names if not re.search(rf"`{name}[`(]", page)] == []
