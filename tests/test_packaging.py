"""The wheel's contents, the extras, and the script that compiles the CUDA kernels."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from helpers import write_file

from gambas_app.assets.files import list_shipped_recipes
from gambas_app.errors import UsageError
from gambas_app.networks.architecture import Architecture
from gambas_app.networks.generator import build_generator
from gambas_app.training.recipe import load_recipe

ROOT = Path(__file__).parents[1]


def test_wheel_has_every_package_file_and_lists_enhancer_recipes(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("gambas_app", "models"):
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    (source / "models/unet.toml").touch()
    assert not any(path.is_symlink() for path in source.rglob("*"))  # Git on Windows breaks links
    (wheel_path,) = WheelBuilder(str(source)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel_path) as wheel:
        wheel.extractall(site)
    for path in (source / "gambas_app").rglob("*"):
        assert (site / path.relative_to(source)).exists()
    code = "from gambas_app.assets.files import *; print(*list_shipped_recipes())"
    names = subprocess.check_output([sys.executable, "-c", code], cwd=site, text=True).split()
    assert names == list(list_shipped_recipes()) and "gambas" in names and "unet" not in names


def test_recipe_name_and_path_give_same_recipe():
    assert load_recipe("resvit") == load_recipe(str(ROOT / "models/resvit.toml"))


@pytest.mark.parametrize("family", ["swinunetr", "umamba"])
def test_baseline_without_monai_names_extra(family, monkeypatch):
    monkeypatch.delitem(sys.modules, "gambas_app.networks.baselines", raising=False)
    monkeypatch.setitem(sys.modules, "monai.networks.blocks", None)
    with pytest.raises(UsageError, match=rf"{family}.*pip install '\.\[monai\]'"):
        build_generator(Architecture(family=family, width=12))


def test_cuda_script_builds_pinned_sources_as_cxx20(tmp_path):
    for name in ("mamba_ssm-2", "causal_conv1d-1"):
        setup_path = write_file(tmp_path / name / "setup.py", f"{name} -std=c++17\n")
        with tarfile.open(tmp_path / f"{name}.tar.gz", "w:gz") as archive:
            archive.add(setup_path.parent, name)
    python = f"""#!/bin/bash
        case $3 in
          download) cat "${{@: -1}}"; cp {tmp_path}/*.tar.gz "${{@: -3:1}}" ;;
          install) echo "$4 $MAMBA_FORCE_BUILD $CUDA_HOME"; cat "${{@: -1}}/setup.py" ;;
          *) echo {tmp_path} ;;
        esac"""
    write_file(tmp_path / "bin/python", python).chmod(0o755)
    command = [ROOT / "containers/install_cuda_kernels.sh"]
    options = {
        "env": {"PATH": f"{tmp_path}/bin:{os.defpath}"},
        "capture_output": True,
        "text": True,
    }

    process = subprocess.run(command, **options)
    assert process.returncode == 64 and "pip install '.[cuda]'" in process.stderr

    write_file(tmp_path / "nvidia/cu13/bin/nvcc", "").chmod(0o755)
    *pins, build, setup = subprocess.run(command, check=True, **options).stdout.splitlines()
    assert [pin.split("==")[0] for pin in pins] == ["causal-conv1d", "mamba-ssm"]
    assert build == f"--no-build-isolation TRUE {tmp_path}/nvidia/cu13"
    assert setup == "mamba_ssm-2 -std=c++20"
