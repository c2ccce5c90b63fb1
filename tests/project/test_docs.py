"""The manual agrees with the product."""

import re
import subprocess

import pytest

from triptych_contract import tensors
from triptych_contract.settings import Settings, format_settings


def test_the_settings_table_has_every_setting_with_its_default(root):
    rows = re.findall(
        r"^\| `(\w+)` \| (\d+|true|false|auto) \|", (root / "docs/serve.md").read_text(), re.M
    )
    assert sorted(map("=".join, rows)) == sorted(format_settings(Settings().by_key()))


def test_every_public_tensor_is_documented(root):
    specs = tensors.GENERATE_INPUTS + tensors.GENERATE_OUTPUTS + tensors.image_tensor_inputs(None)
    specs += tensors.ENCODE_INPUTS + tensors.ENCODE_OUTPUTS
    page = (root / "docs/api.md").read_text()
    assert [spec.name for spec in specs if f"`{spec.name}`" not in page] == []


def test_links_and_source_paths_lead_somewhere(root):
    sources = subprocess.run(["git", "ls-files"], cwd=root, capture_output=True, text=True)
    if sources.returncode:
        pytest.skip("this is not a git checkout")
    for page in [root / "README.md", *root.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https:|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
        for path in re.findall(r"`([\w/]+\.py)`", page.read_text()):
            assert f"/{path}\n" in "/" + sources.stdout.replace("\n", "\n/"), f"{page.name}: {path}"


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_to_sections_lead_to_headings(root):
    for page in [root / "README.md", root / "CHANGELOG.md", *root.glob("docs/*.md")]:
        for link, anchor in re.findall(r"\]\((?!https:)([^)#]*)#([^)]+)\)", page.read_text()):
            target = page.parent / link if link else page
            assert anchor in anchors(target), f"{page.name}: {link}#{anchor}"
