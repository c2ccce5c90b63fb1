"""The upgrade of an old manifest keeps what its user chose and what its graphs are."""

import json
from pathlib import Path

import pytest

from triptych_contract.errors import TriptychError
from triptych_contract.manifest import SUFFIX, read_manifest, write_manifest
from triptych_contract.quantization import EXACT, QuantSpec

FOLDER = Path(__file__).parent
STORED = sorted(FOLDER.glob(f"v*/*/*{SUFFIX}"))


def read_with(tmp_path, export, **changes):
    """A dict among the `changes` is merged into the stored one."""
    path = FOLDER / f"{export}{SUFFIX}"
    values = json.loads(path.read_text())
    for key, change in changes.items():
        values[key] = values[key] | change if isinstance(change, dict) else change
    (tmp_path / path.name).write_text(json.dumps(values))
    return read_manifest(tmp_path, values["name"])


@pytest.mark.parametrize("path", STORED, ids=lambda path: str(path.relative_to(FOLDER)))
def test_a_manifest_is_the_same_after_it_is_written_in_the_present_format(path, tmp_path):
    manifest = read_manifest(path.parent, path.name.removesuffix(SUFFIX))
    write_manifest(manifest, tmp_path)
    assert read_manifest(tmp_path, manifest.name) == manifest


@pytest.mark.parametrize(
    ("export", "changes", "kept"),
    [
        ("v1/repository/old", {}, {"max_items": 3}),
        ("v2/repository/encoder", {}, {}),
        ("v2/repository/encoder", {"settings": {"max_batch_tokens": 9}}, {"max_batch_tokens": 9}),
        ("v3/devices/engines", {}, {}),
        ("v3/devices/gpu", {}, {}),
        ("v3/devices/gpu", {"settings": {"cache_tokens": 99}}, {"cache_tokens": 99}),
        (
            "v3/devices/gpu",
            {"settings": {"max_batch_sequences": 8, "cache_tokens": 8 * 160}},
            {"max_batch_sequences": 8},
        ),
        (
            "v3/repository/pages",
            {"language": {"context_tokens": 8192}, "settings": {"cache_tokens": 32768}},
            {},
        ),
        (
            "v3/repository/chat",
            {"language": {"context_tokens": 30000}, "settings": {"cache_tokens": 30000}},
            {"cache_tokens": 30000},
        ),
        ("v4/repository/mixed", {}, {}),
        ("v5/repository/tuned", {"settings": {"max_batch_tokens": 256}}, {"max_batch_tokens": 256}),
    ],
)
def test_settings_that_the_exporter_filled_in_are_dropped(tmp_path, export, changes, kept):
    assert read_with(tmp_path, export, **changes).settings == kept


def test_an_engines_limits_become_facts_of_the_build(tmp_path):
    engines = read_with(tmp_path, "v3/devices/engines")
    assert engines.build.engine_limits == {"max_batch_sequences": 32, "max_batch_tokens": 1024}
    assert read_with(tmp_path, "v4/repository/mixed").build.engine_limits == {}


def spec_of(tmp_path, label):
    manifest = read_with(tmp_path, "v5/repository/tuned", precisions={"language_model": label})
    return manifest.quantization["language_model"]


@pytest.mark.parametrize(
    "label",
    [
        "bf16",
        "int8 in groups of 128; by rows in blocks but blocks.[0-3]",
        "int8 in groups of 128; by mixed rows in blocks, head",
        "int8 in groups of 128; by rows in blocks; fp32 in blocks.[0-5]",
        "int8 in groups of 128; of 16 in blocks.0, blocks.11",
        "int8 in groups of 32; fp32 in *.qkv, *.attention_out, *.mlp, head",
        "int8 weights in fp16; fp16 in blocks.0, blocks.11, blocks.*.down",
    ],
)
def test_an_old_label_becomes_a_spec_that_reads_the_same(tmp_path, label):
    spec = spec_of(tmp_path, label)
    assert (spec.label, spec.precision, spec.limits.exact) == (label, label[:4], False)


def test_fp32_summed_in_parts_is_judged_as_fp32(tmp_path):
    spec = spec_of(tmp_path, "fp32, summed in parts")
    assert (spec, spec.limits) == (QuantSpec(), EXACT)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"precisions": {"language_model": "int3"}}, "unknown precision 'int3'"),
        ({"language": {"width": "wide"}}, r"language\.width"),
    ],
)
def test_a_damaged_manifest_is_refused_by_its_field(tmp_path, changes, message):
    with pytest.raises(TriptychError, match=f"{message}.*export the model again"):
        read_with(tmp_path, "v5/repository/tuned", **changes)
