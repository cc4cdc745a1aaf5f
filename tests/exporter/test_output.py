"""An export replaces only what vecpact wrote, and a killed export leaves a complete bundle."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import vecpact

KILLED_EXIT_STATUS = 9
KILLED_WRITER_SCRIPT = f"""
import os
import sys
from pathlib import Path

from vecpact.utils import filesystem


def rename_and_exit(source, target):
    os.rename(source, target)
    os._exit({KILLED_EXIT_STATUS})


directory = Path(sys.argv[1])
kill_point = sys.argv[2]
if kill_point == "between renames":  # on a file system that cannot exchange two directories
    filesystem._exchange_paths = lambda first, second: False
    Path.rename = rename_and_exit

with filesystem.replace_directory_atomically(directory) as staging_directory:
    (staging_directory / "model.onnx").write_text("incomplete")
    if kill_point == "while writing":
        os._exit({KILLED_EXIT_STATUS})
"""


@pytest.mark.parametrize("manifest", ['{"name": "My App", "icons": []}', '{"format": 1, "files": ["index.html"]}', "["])
def test_directory_with_an_unrelated_manifest_is_not_replaced(checkpoint, tmp_path, manifest):
    (tmp_path / "manifest.json").write_text(manifest)
    (tmp_path / "index.html").write_text("home")

    with pytest.raises(vecpact.InputError, match="is not a bundle"):
        vecpact.export(checkpoint, tmp_path, force=True)
    assert (tmp_path / "index.html").read_text() == "home"


@pytest.mark.parametrize("force", [False, True])
def test_user_file_in_a_bundle_is_not_deleted(checkpoint, bundle, tmp_path, force):
    output = shutil.copytree(bundle, tmp_path / "bundle")
    user_file = output / "notes/results.txt"
    user_file.parent.mkdir()
    user_file.write_text("user content")

    with pytest.raises(vecpact.InputError, match=r"notes/results\.txt, which vecpact did not write"):
        vecpact.export(checkpoint, output, force=force)
    assert user_file.read_text() == "user content"


def test_user_model_in_a_triton_repository_is_not_deleted(cli, bundle, tmp_path):
    cli("triton", bundle, "-o", "repo", "--backend", "tensorrt")
    cli("triton", bundle, "-o", "repo", "--force", "--name", "other")
    user_file = tmp_path / "repo/reranker/config.pbtxt"
    user_file.parent.mkdir()
    user_file.write_text("user content")

    result = cli("triton", bundle, "-o", "repo", "--force", status=1)

    assert "reranker/config.pbtxt" in result.stderr
    assert user_file.read_text() == "user content"


@pytest.mark.parametrize("kill_point", ["while writing", "between renames"])
def test_next_export_recovers_from_a_killed_export(checkpoint, other_bundle, tmp_path, kill_point):
    output = shutil.copytree(other_bundle, tmp_path / "bundle")
    process = subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, output, kill_point])
    assert process.returncode == KILLED_EXIT_STATUS

    with pytest.raises(vecpact.InputError, match="contains a different bundle"):
        vecpact.export(checkpoint, output)

    assert not vecpact.diff(output, other_bundle)
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]


@pytest.mark.skipif(sys.platform not in ("linux", "darwin"), reason="needs a system call that exchanges two paths")
def test_output_directory_exists_throughout_a_replacement(checkpoint, other_bundle, tmp_path, monkeypatch):
    output = shutil.copytree(other_bundle, tmp_path / "bundle")
    original_rename = Path.rename

    def rename_and_check(source, target):
        original_rename(source, target)
        assert (output / "manifest.json").exists()

    monkeypatch.setattr(Path, "rename", rename_and_check)
    vecpact.export(checkpoint, output, force=True)

    assert [difference.field for difference in vecpact.diff(output, other_bundle)] == ["model_revision"]


@pytest.mark.parametrize("name", ["on", "null"])
def test_model_name_that_is_a_yaml_keyword_stays_a_string(cli, bundle, tmp_path, name):
    cli("triton", bundle, "-o", "repo", "--name", name)

    deployment, service = yaml.safe_load_all((tmp_path / "repo/kubernetes.yaml").read_text())
    assert deployment["metadata"]["name"] == service["metadata"]["name"] == name
    assert deployment["spec"]["template"]["metadata"]["labels"] == service["spec"]["selector"] == {"app": name}
