import pytest

from tensorops.cuda import libraries, nvrtc


@pytest.mark.skipif(libraries.version("nvrtc") is None, reason="needs NVRTC, from the cu13 or cu12 extra")
def test_looking_in_the_cache_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSOROPS_CACHE_DIR", str(tmp_path))
    source = 'extern "C" __global__ void nothing() {}'
    assert nvrtc.cached_cubin(source, 90) is None and not list(tmp_path.iterdir())
    assert nvrtc.compile_cubin(source, 90) == nvrtc.cached_cubin(source, 90)
    assert nvrtc.cached_cubin(source, 80) is None
