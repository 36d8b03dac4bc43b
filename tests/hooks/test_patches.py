import importlib
from types import SimpleNamespace

import pytest

from parcheck.hooks import patches


class Base:
    def inherited(self):
        return "inherited"


class Child(Base):
    @staticmethod
    def static():
        return "static"


@pytest.mark.parametrize("name", ["inherited", "static"])
def test_a_patch_is_listed_and_undoing_it_leaves_the_class_as_it_was(name):
    before = dict(vars(Child))
    patch = patches.replace(Child, name, lambda *_: "patched")
    assert getattr(Child(), name)() == "patched" and patch in patches.applied()
    patch.undo()
    assert getattr(Child(), name)() == name and patch not in patches.applied()
    assert vars(Child) == before


def test_a_missing_target_undoes_the_patches_that_belong_with_it():
    owner, exporter = SimpleNamespace(f=abs), SimpleNamespace(f=abs)
    with pytest.raises(AttributeError), patches.all_or_nothing():
        patches.wrap(owner, "f", lambda original, x: original(x) + 1, exporter)
        assert (owner.f(-1), exporter.f(-1)) == (2, 2)
        patches.wrap(owner, "gone", print)
    assert owner.f is exporter.f is abs


def test_a_module_is_patched_before_its_importer_sees_it(tmp_path, monkeypatch):
    (tmp_path / "late_library.py").write_text("answer = 1")
    (tmp_path / "late_importer.py").write_text("from late_library import answer")
    monkeypatch.syspath_prepend(tmp_path)
    patches.when_imported("late_library", lambda module: patches.replace(module, "answer", 2))
    assert importlib.import_module("late_importer").answer == 2
