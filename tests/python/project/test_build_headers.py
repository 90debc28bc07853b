"""CMake refuses headers that are too old, before anything is compiled."""

import shutil
import subprocess

import pytest
from folders import ROOT


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_each_old_header_is_named_with_its_remedy(tmp_path):
    def configure(fmt_version, device_type):
        for name, text in [
            ("fmt/format.h", f"#define FMT_VERSION {fmt_version}\n"),
            ("dlpack/dlpack.h", f"enum {{ {device_type} = 13 }};\n"),
        ]:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        options = [f"-D{name}_INCLUDE_DIR={tmp_path}" for name in ("FMT", "DLPACK")]
        command = ["cmake", "-S", ROOT, "-B", tmp_path / "build", "-DTILEWIRE_PYTHON=OFF", *options]
        return " ".join(subprocess.run(command, capture_output=True, text=True).stderr.split())

    assert "format.h is too old. Install {fmt} 9.1" in configure(70103, "kDLCUDAManaged")
    assert "dlpack.h is too old. Install DLPack 0.6" in configure(90100, "kDLGPU")
    assert configure(90100, "kDLCUDAManaged") == ""
