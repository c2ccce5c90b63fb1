import subprocess
import sys

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from triptych.wire import make_request
from triptych_contract import tensors
from triptych_contract.errors import (
    InternalError,
    InvalidItem,
    InvalidRequest,
    NotFinite,
    Overloaded,
    TriptychError,
    from_wire,
)
from triptych_contract.manifest import check_name, default_name
from triptych_contract.settings import Settings, parse_settings


@given(
    st.sampled_from([InvalidRequest, Overloaded, InternalError]),
    st.text() | st.just("task must not be 'x internal: y'"),
    st.sampled_from(["", "in ensemble 'invalid', ", "[request id: 7] "]),
)
def test_an_error_survives_the_wire(kind, message, prefix):
    recovered = from_wire(prefix + kind(message).to_wire())
    assert (type(recovered), str(recovered)) == (kind, message)


@given(st.sampled_from([InvalidItem, NotFinite]), st.text(), st.none() | st.integers(0, 2047))
@example(InvalidItem, "a [kind=not_finite index=1]", None)
def test_an_error_keeps_its_kind_and_its_items_index(kind, message, index):
    recovered = from_wire("in ensemble 'a', " + kind(message, index).to_wire())
    assert (type(recovered), str(recovered), recovered.index) == (kind, message, index)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0~")))
def test_every_source_gets_a_name_that_is_safe_to_write(source):
    name = check_name(default_name(source))
    assert not set(name) & set('"\\/\n ')


@pytest.mark.parametrize("name", ['a" }', "../up", "a\n", "", ".hidden", "-x"])
def test_a_name_that_could_escape_its_config_or_folder_is_refused(name):
    with pytest.raises(TriptychError, match="cannot name a model"):
        check_name(name)


def test_the_default_name_is_the_last_part():
    assert default_name("openai-community/gpt2") == "gpt2"
    assert default_name("runs/my model v2/") == "my-model-v2"


@given(
    st.sampled_from(["cache_tokens=", "cache_tokens", "=", "x=", ""]),
    st.text() | st.integers().map(str),
)
def test_a_setting_is_taken_exactly_or_refused(start, rest):
    try:
        changes = parse_settings([start + rest])
    except TriptychError:
        return
    written, taken = rest.lstrip("=").strip(), Settings().changed(changes).caches.cache_tokens
    if taken is None:
        assert written.lower() == "auto" or int(written) == 0
    else:
        assert taken == int(written) >= 1


@pytest.mark.parametrize(
    "values",
    [
        {"max_tokens": 2**32 + 2},
        {"max_tokens": 2.5},
        {"max_tokens": "2"},
        {"seed": -1},
        {"seed": 2**64},
        {"stream": "no"},
        {"input_ids": [[1], [2, 3]]},
        {"input_ids": np.array([2**31])},
        {"text_input": "\ud800"},
        {"stop_words": [1]},
        {"image": "no such picture.png"},
        {"max_token": 1},
    ],
    ids=ascii,
)
def test_the_client_refuses_what_would_change_on_the_way(values):
    with pytest.raises(InvalidRequest, match=next(iter(values))):
        make_request("m", tensors.GENERATE_INPUTS, values)


def imported_by(code):
    script = f"import sys; before = set(sys.modules); {code}; print(*set(sys.modules) - before)"
    names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    return {name.partition(".")[0] for name in names}


def test_the_command_line_starts_without_torch():
    assert not imported_by("import triptych.cli") & {"torch", "transformers", "onnxruntime"}


def test_the_contract_needs_only_msgspec(root):
    modules = [path.stem for path in (root / "python_backend/triptych_contract").glob("[a-z]*.py")]
    imported = imported_by(f"from triptych_contract import {', '.join(modules)}")
    assert imported - sys.stdlib_module_names - imported_by("import msgspec") == {
        "triptych_contract"
    }
