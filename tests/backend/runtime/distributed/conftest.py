import pytest

from support import tiny
from triptych_export.export import ExportOptions, export


@pytest.fixture(scope="session")
def even_repository(tmp_path_factory):
    """Holds `even`, a tiny GPT-2 for torch whose heads divide and whose other sizes do not."""
    folder = tmp_path_factory.mktemp("even")
    source = tiny.save_gpt2(folder / "even", n_head=4, n_layer=3, n_inner=101)
    export(str(source), folder / "models", ExportOptions(None, "torch", "fp32"))
    return folder / "models"
