"""The package's lazily imported names agree with the stub that type checkers read."""

import ast
from pathlib import Path

import pytest

import vecpact
from vecpact._exports import MODULE_BY_NAME


def test_stub_declares_each_public_name_with_its_module():
    stub = ast.parse(Path(vecpact.__file__).with_suffix(".pyi").read_text())
    module_by_name = {}
    for statement in stub.body:
        for alias in statement.names:
            assert alias.asname == alias.name, "a stub re-exports a name only as `import X as X`"
            module_by_name[alias.name] = statement.module

    assert module_by_name == MODULE_BY_NAME


def test_each_public_name_is_defined_in_its_module():
    assert dir(vecpact) == vecpact.__all__ == sorted(MODULE_BY_NAME)
    for name, module in MODULE_BY_NAME.items():
        assert getattr(vecpact, name).__module__ == module


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'absent'"):
        _ = vecpact.absent
