"""What an export's identity follows, and what it does not."""

import shutil
from dataclasses import replace

import pytest

from support import tiny
from triptych import TriptychError
from triptych_export import export as exporting
from triptych_export.checkpoint import open_checkpoint
from triptych_export.export import ExportOptions, export
from triptych_export.sampling_defaults import read_sampling_defaults

QUICK = ExportOptions(precision="fp32", skip_verify=True)
BIAS = "transformer.ln_f.bias"


def retrained(checkpoint, folder):
    return tiny.variant(checkpoint, folder, weights=lambda t: t.update({BIAS: t[BIAS] + 1}))


def test_the_id_follows_the_source_the_recipe_and_the_exporter(tiny_gpt2, tmp_path, monkeypatch):
    def exported(source, **changes):
        return export(str(source), tmp_path / "models", replace(QUICK, **{"name": "m"} | changes))

    first = exported(tiny_gpt2)
    copy = shutil.copytree(tiny_gpt2, tmp_path / "copy")
    (copy / "optimizer.pt").write_text("no part of the model")
    same = exported(copy, name="another-name")
    assert (same.export_id, same.source.revision) == (first.export_id, first.source.revision)

    others = [
        exported(retrained(tiny_gpt2, tmp_path / "retrained")),
        exported(copy, pooling="mean"),
    ]
    monkeypatch.setattr(exporting, "exporter_revision", lambda: "fixed")
    others.append(exported(copy))
    assert len({one.export_id for one in (first, *others)}) == 4
    assert [one.source.revision == first.source.revision for one in others] == [False, True, True]


@pytest.mark.parametrize(
    "stated", [{"top_p": 0}, {"temperature": "hot"}, {"top_k": 2.5}, {"repetition_penalty": -1}]
)
def test_a_sampling_default_that_no_request_could_have_is_refused(tiny_gpt2, tmp_path, stated):
    folder = tiny.variant(tiny_gpt2, tmp_path / "odd")
    tiny.edit_json(folder / "generation_config.json", **stated)
    with pytest.raises(TriptychError, match=f"{next(iter(stated))} in generation_config.json"):
        read_sampling_defaults(open_checkpoint(str(folder)))
