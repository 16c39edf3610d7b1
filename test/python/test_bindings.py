"""The Python package's declarations follow the C headers."""

import runpy

import pytest

from fsdpc._native.library import decode_settings, encode_settings
from programs import ROOT

TOOL = runpy.run_path(str(ROOT / "tools" / "bindings.py"))


def test_the_generated_modules_are_current():
    for path, text in TOOL["generated"]().items():
        assert path.read_text() == text, "run tools/dev format"


@pytest.mark.parametrize(
    "declaration", ["void f(float x)", "extern int64_t count", "typedef struct s { int64_t a[2]; } s"]
)
def test_a_declaration_of_an_unknown_form_is_refused(declaration):
    with pytest.raises(ValueError, match="known"):
        TOOL["Translator"]().add(declaration)


def test_infinite_settings_cross_as_valid_json():
    encoded = encode_settings('[{"limit": -Infinity, "name": "NaN"}]')
    assert encoded == b'[{"limit": {"real": "-inf"}, "name": "NaN"}]'
    assert decode_settings(encoded) == [{"limit": float("-inf"), "name": "NaN"}]
