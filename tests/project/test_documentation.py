import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_examples_pass(pytester):
    """Each Python block that defines a dist test, as a file of its own."""
    examples = {
        f"test_{page.stem.lower()}_{number}": block
        for page in PAGES
        for number, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
        if "@dist_test" in block
    }
    assert "test_readme_0" in examples
    pytester.makepyfile(**examples)
    result = pytester.run(sys.executable, "-m", "parcheck", "run")
    assert result.ret == 0
    matrix = (pytester.path / "reports/matrix.csv").read_text()
    assert all(f"{name}.py" in matrix for name in examples) and ",weak," not in matrix


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r"\]\(([^):#]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in readme] == []
