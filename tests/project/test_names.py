"""Code asks a family or a runtime what it can do. Only its own module asks which one it is."""

import ast
from fnmatch import fnmatch

import pytest

from triptych_contract.language_families import LANGUAGE_FAMILIES
from triptych_contract.runtimes import RUNTIMES

SOURCE_ROOTS = ("clients", "export", "python_backend")
RUNTIME_HOMES = ["*/triptych_contract/runtimes.py"]
BLIP2_HOMES = ["*/families/blip2*"]
DEEPSEEK_HOMES = ["*/families/deepseek*"]
IMAGE_ENCODER_HOME = "*/families/image_encoder/*"
# Each name, as a string or as a variable, and the files that may compare it.
HOMES = {
    **{
        entry.model_type: [f"*/triptych_models/families/{entry.model_file}.py"]
        for entry in LANGUAGE_FAMILIES
    },
    **dict.fromkeys([*RUNTIMES, "ONNX_RUNTIME", "TORCH", "TENSORRT"], RUNTIME_HOMES),
    # This is also the name of a Python package, of which TensorRT has two.
    "tensorrt": [*RUNTIME_HOMES, "*/runtime/tensorrt/*", "*/triptych_export/engines/*"],
    **dict.fromkeys(["blip-2", "BLIP2"], BLIP2_HOMES),
    **dict.fromkeys(["deepseek_ocr2", "deepseek_vl_v2", "DEEPSEEK_OCR2"], DEEPSEEK_HOMES),
    **dict.fromkeys(["instructblip", "INSTRUCTBLIP"], BLIP2_HOMES),
    **{name: ["*/families/idefics3.py"] for name in ("idefics3", "IDEFICS3", ".splitting")},
    **{name: ["*/families/llava.py"] for name in ("llava", "LLAVA")},
    **{name: [IMAGE_ENCODER_HOME] for name in ("dinov2", "clip", "siglip", "IMAGE_ENCODER")},
    "vit": ["*/triptych_export/towers.py", IMAGE_ENCODER_HOME],
    # This field of a manifest is set for one family alone, so reading it asks the same question.
    ".tiling": [*DEEPSEEK_HOMES, "*/benchmarks/pages.py"],
}


def names_in(node, constants):
    """The strings and variables of an expression. A module's constant stands for its value."""
    for child in ast.walk(node):
        if isinstance(child, ast.Constant) and isinstance(child.value, str):
            yield child.value
        elif isinstance(child, ast.Name) and child.id in constants:
            yield from names_in(constants[child.id], {})
        elif isinstance(child, ast.Name) and child.id.isupper():
            yield child.id
        elif isinstance(child, ast.Attribute) and child.attr.isupper():
            yield child.attr


def compared_names(tree):
    """Each with its line."""
    constants = {
        node.targets[0].id: node.value
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare | ast.MatchValue):
            for name in names_in(node, constants):
                yield name, node.lineno
        elif isinstance(node, ast.Attribute):
            yield f".{node.attr}", node.lineno


def family_classes_tested(tree):
    """The lines on which `isinstance` is asked about something from a model file."""
    imported = {
        alias.asname or alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        and (node.module or "").startswith("triptych_models.families")
        for alias in node.names
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "isinstance":
            names = {one.id for one in ast.walk(node.args[1]) if isinstance(one, ast.Name)}
            if names & imported:
                yield node.lineno


def faults(path, code):
    tree = ast.parse(code)
    found = [
        f"{path}:{line} compares {name}"
        for name, line in compared_names(tree)
        if name in HOMES and not any(fnmatch(path, home) for home in HOMES[name])
    ]
    if not fnmatch(path, "*/triptych_models/families/*"):
        found += [f"{path}:{line} tests a family's class" for line in family_classes_tested(tree)]
    return found


def test_no_family_or_runtime_is_told_by_its_name_outside_its_own_module(root):
    files = [path for folder in SOURCE_ROOTS for path in (root / folder).rglob("*.py")]
    assert len(files) > 100
    found = []
    for path in files:
        found += faults(str(path.relative_to(root)), path.read_text())
    assert found == []


@pytest.mark.parametrize(
    "code",
    [
        "if config['model_type'] == 'llama': ...",
        "if kind not in ('gpt2', 'other'): ...",
        "KINDS = {'t5': 1}\nif kind in KINDS: ...",
        "match kind:\n  case 'blip-2': ...",
        "if manifest.runtime != 'tensorrt': ...",
        "if manifest.runtime == runtimes.TORCH.name: ...",
        "if family is DEEPSEEK_OCR2: ...",
        "if manifest.vision.tiling: ...",
        "from triptych_models.families import t5\nif isinstance(config, t5.T5Config): ...",
    ],
)
def test_each_way_of_asking_is_found(code):
    assert len(faults("export/triptych_export/export.py", code)) == 1


def test_a_model_file_may_ask_about_its_own_family_alone():
    path = "python_backend/triptych_models/families/llama.py"
    assert faults(path, "kind == 'llama'") == []
    assert faults(path, "kind == 'qwen2'") == [f"{path}:1 compares qwen2"]
