"""When the CUDA library is built, and for which GPUs. None of this runs nvcc."""

import pytest

from csrc import build as native
from csrc import build_cuda, driver
from csrc.__main__ import build_libraries
from csrc.build import BuildError


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in ("FUSEZOO_CUDA", "TORCH_CUDA_ARCH_LIST", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(nvcc, cuda_torch):
        (tmp_path / "bin").mkdir()
        (tmp_path / "lib").mkdir()
        if nvcc:
            (tmp_path / "bin/nvcc").touch(mode=0o755)
        if cuda_torch:
            (tmp_path / "lib/libtorch_cuda.so").touch()
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        monkeypatch.setattr(native, "torch_dir", lambda: tmp_path)

    return set_up


@pytest.mark.parametrize("nvcc", [False, True])
@pytest.mark.parametrize("cuda_torch", [False, True])
def test_it_takes_nvcc_and_a_cuda_torch_unless_forced(machine, monkeypatch, nvcc, cuda_torch):
    machine(nvcc, cuda_torch)
    assert build_cuda.wanted() == (nvcc and cuda_torch)
    monkeypatch.setenv("FUSEZOO_CUDA", "0")
    assert not build_cuda.wanted()
    monkeypatch.setenv("FUSEZOO_CUDA", "1")
    assert build_cuda.wanted()


def test_an_unclear_setting_is_refused(monkeypatch):
    monkeypatch.setenv("FUSEZOO_CUDA", "yes")
    with pytest.raises(BuildError, match="must be 0 or 1, got 'yes'"):
        build_cuda.wanted()


def test_building_without_nvcc_names_the_cure(machine, monkeypatch, tmp_path):
    machine(nvcc=False, cuda_torch=True)
    with pytest.raises(BuildError, match=r"need nvcc.*CUDA_HOME.*FUSEZOO_CUDA=0"):
        build_cuda.build(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("asked", "visible", "expected"),
    [
        ("8.6;9.0", [(7, 5)], "8.6;9.0"),
        (None, [], "7.5 8.0 9.0+PTX"),
        (None, [(8, 6)], "8.6+PTX"),
        ("native", [(7, 5), (10, 0)], "7.5 10.0+PTX"),
        (None, [(12, 0)], "10.0+PTX"),  # newer than this nvcc
        (None, [(7, 0), (9, 0)], "9.0+PTX"),
        (None, [(6, 1)], "7.5 8.0 9.0+PTX"),
    ],
)
def test_the_list_comes_first_then_the_visible_gpus(monkeypatch, asked, visible, expected):
    if asked:
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", asked)
    monkeypatch.setattr(driver, "visible_capabilities", lambda: visible)
    monkeypatch.setattr(build_cuda, "compilable_architectures", lambda: [70, 75, 80, 86, 90, 100])
    assert build_cuda.architecture_list() == expected


@pytest.mark.parametrize(
    ("architectures", "codes"),
    [
        ("8.0 9.0+PTX", ["80,code=sm_80", "90,code=[sm_90,compute_90]"]),
        ("6.0;7.0;7.5;", ["75,code=sm_75"]),
        ("9.0a 10.0", ["90a,code=sm_90a", "100,code=sm_100"]),
        ("Hopper+PTX;9.0", ["90,code=[sm_90,compute_90]"]),
        ("Volta;Ada", ["89,code=[sm_89,compute_89]"]),
    ],
)
def test_the_list_has_the_syntax_of_torch(architectures, codes):
    expected = [f"-gencode=arch=compute_{code}" for code in codes]
    assert build_cuda.gencode_flags(architectures) == expected


@pytest.mark.parametrize(
    ("architectures", "cause"),
    [("sm_80", "has 'sm_80'"), ("80", "has '80'"), ("7.0", "7.5 or later")],
)
def test_a_list_that_cannot_be_built_is_refused(architectures, cause):
    with pytest.raises(BuildError, match=cause):
        build_cuda.gencode_flags(architectures)


@pytest.fixture
def cuda_12_driver(monkeypatch, tmp_path):
    source = tmp_path / "driver.cpp"
    source.write_text("""extern "C" {
        int cuInit(int) { return 0; }
        int cuDriverGetVersion(int* version) { *version = 12040; return 0; }
        int cuDeviceGetCount(int* count) { *count = 3; return 0; }
        int cuDeviceGet(int* gpu, int index) { *gpu = index ? 75 : 86; return 0; }
        int cuDeviceGetAttribute(int* value, int which, int gpu) {
          *value = which == 75 ? gpu / 10 : gpu % 10;
          return 0;
        }}""")
    library = str(tmp_path / "libcuda.so.1")
    native.run([*native.compiler(), "-shared", "-fPIC", str(source), "-o", library])
    monkeypatch.setattr(driver, "LIBRARY", library)


@pytest.mark.usefixtures("cuda_12_driver")
def test_the_driver_names_the_gpus():
    assert (driver.cuda_major(), driver.visible_capabilities()) == (12, [(7, 5), (8, 6)])


def test_without_a_driver_there_are_no_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "LIBRARY", str(tmp_path / "absent.so"))
    assert (driver.cuda_major(), driver.visible_capabilities()) == (0, [])


@pytest.mark.usefixtures("cuda_12_driver")
@pytest.mark.parametrize(
    ("release", "forced", "builds"), [("13.0", "", False), ("13.0", "1", True), ("12.8", "", True)]
)
def test_an_nvcc_too_new_for_the_driver_leaves_a_cpu_install(
    machine, monkeypatch, tmp_path, capsys, release, forced, builds
):
    machine(nvcc=True, cuda_torch=True)
    (tmp_path / "bin/nvcc").write_text(
        f"#!/bin/sh\necho 'Cuda compilation tools, release {release},'"
    )
    built = []
    monkeypatch.setenv("FUSEZOO_CUDA", forced)
    monkeypatch.setattr(native, "build", lambda _: built.append("cpu"))
    monkeypatch.setattr(build_cuda, "build", lambda _: built.append("cuda"))
    build_libraries(tmp_path)
    assert built == ["cpu", "cuda"][: 1 + builds]
    assert ("the driver runs only CUDA 12" in capsys.readouterr().err) != builds
